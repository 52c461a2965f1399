"""The claims that `ffn_anatomy.py` tests."""
