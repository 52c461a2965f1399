"""Runs many changed forward passes at once, under one memory budget."""
