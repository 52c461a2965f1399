"""Resumable runs: their keys, chunks, folder and workers."""
