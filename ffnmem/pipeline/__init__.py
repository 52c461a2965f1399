"""Resumable runs, their reports, and the standard pipelines."""
