"""Causal tracing (Meng et al. 2022): corrupt the subject, then restore one clean state at a time."""
