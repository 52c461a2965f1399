"""Facts, rewrites and corpora, and their readers. No torch."""
