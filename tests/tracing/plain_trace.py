"""Causal tracing the slow way: one plain forward pass per cell and corrupted run."""

from functools import partial

import numpy as np


def put(place, state, x):
    x = x.clone()
    x[0, place] = state
    return x


def noise_hooks(corrupted):
    return [] if corrupted.noise is None else [("embedding", 0, lambda x: x + corrupted.noise)]


def plain_trace(oracle, clean, corrupted, places, table, window, hold=None):
    """The log-probability for each row of the table. `places` maps clean positions to corrupted ones."""
    depth, noise = len(oracle.blocks), noise_hooks(corrupted)
    states = {site: oracle.read(clean, site)[0] for site in table["site"].unique()}
    held = oracle.read(corrupted, hold, noise)[0] if hold else None
    logprobs = []
    for row in table.itertuples():
        width = 1 if row.site == "residual" else window
        layers = [n for n in range(depth) if -(width // 2) <= n - row.layer < (width + 1) // 2]
        together = row.position in (clean.answer if oracle.masked else clean.answer[:1])
        own = [(places[position], position) for position in (clean.answer if together else [row.position])]
        # As in the authors' code, every layer is held. A restored state then overrides a held one.
        hooks = [(hold, n, partial(put, p, held[n, p])) for n in range(depth) if hold for p, _ in own]
        hooks += [(row.site, n, partial(put, p, states[row.site][n, q])) for n in layers for p, q in own]
        logprobs.append(oracle.of(corrupted, noise + hooks).item())
    return np.array(logprobs)
