"""The standard pipelines: `probe` for one fact, and `study` for many."""
