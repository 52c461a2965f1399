"""A report's pages, rendered from plain data."""
