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
        width, place = 1 if row.site == "residual" else window, places[row.position]
        layers = [n for n in range(depth) if -(width // 2) <= n - row.layer < (width + 1) // 2]
        # As in the authors' code, every layer is held. A restored state then overrides a held one.
        hooks = [(hold, n, partial(put, place, held[n, place])) for n in range(depth) if hold]
        hooks += [(row.site, n, partial(put, place, states[row.site][n, row.position])) for n in layers]
        logprobs.append(oracle.of(corrupted, noise + hooks).item())
    return np.array(logprobs)
