"""Erase and rewrite facts in the FFN weights."""
