"""Trace the residual stream, the FFN and attention, by layer and token."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from ffnmem.engine.results import prompt_table
from ffnmem.engine.sides import carried
from ffnmem.facts.fact import Facts
from ffnmem.interventions.windows import windows
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.places import At, as_place
from ffnmem.model.prompts import Prompt, encode
from ffnmem.model.scope import isolated
from ffnmem.progress import progress
from ffnmem.splitting import splits
from ffnmem.tracing.corruption import Swap, corruption
from ffnmem.tracing.grid import cells, label
from ffnmem.tracing.pairs import effects, paired, separate_sides
from ffnmem.tracing.restoring import estimated, measured
from ffnmem.validation import check_choice, check_result, chosen

SITES: tuple[Site, ...] = ("residual", "ffn", "attention")


@splits()
@isolated
def trace(
    model: Model,
    facts: Facts,
    *,
    sites: Site | Sequence[Site] = SITES,
    window: int | None = None,
    samples: int = 10,
    swap: Swap | None = None,
    seed: int = 0,
    noise: float = 3.0,
    at: At = "all",
    by_role: bool = False,
    hold: Literal["ffn", "attention"] | None = None,
    method: Literal["exact", "gradient"] = "exact",
) -> pd.DataFrame:
    """Corrupt the subject, restore one clean state, and measure the answer (Meng et al. 2022).

    `prob` is the answer's probability with the state restored, and `effect` is `prob − prob_corrupted`; both
    are means over the corrupted runs. `log_effect` is the mean rise of the log-probability, in nats.
    `residual` at layer l is block l's output. `ffn` and `attention` are the sub-layers' own outputs over
    `window` layers around l, by default a fifth of the depth. The positions that predict the answer are
    restored together. For a fact with a rival answer, both effects are the rise of the margin.

    The subject's embeddings get `samples` draws of Gaussian noise, of `noise` times their own standard
    deviation. `swap` puts another subject there instead: one, several to average over, or a mapping from
    fact ids to either. Positions are those of the clean prompt, aligned with the other by role.

    `at` limits the positions, and `by_role` restores all of a role's positions together. `hold` keeps the
    FFN or attention at its corrupted values at the restored positions, wherever it is not itself restored.
    `method="gradient"` estimates every cell from one forward and backward pass per corrupted run.
    """
    sites = chosen("site", sites, SITES)
    check_choice("method", method, ("exact", "gradient"))
    if hold is not None:
        check_choice("hold", hold, ("ffn", "attention"))
        if method == "gradient":
            raise ValueError('hold needs method="exact": one gradient can\'t hold each position in turn.')
    spans = windows(model.n_layers, window)
    prompts, at = encode(model, facts), as_place(at)
    sides = {prompt: separate_sides(prompt) for prompt in prompts}
    every = [side for own in sides.values() for side in own]
    corrupt = corruption(model, every, samples=samples, noise=noise, swap=swap, seed=seed)
    check_result(len(sites) * model.n_layers * sum(len(prompt.positions(at)) for prompt in prompts))
    grid = {}
    for prompt in prompts:
        grid[prompt] = grid[sides[prompt][0]] = own = cells(model, prompt, at, sites, spans, by_role=by_role)
        for side in prompt.others:
            grid[side] = [replace(c, restored=tuple(carried(prompt, side, c.restored)[1])) for c in own]

    gradient = method == "gradient"
    corrupted_sites = sites if gradient else [hold] if hold else []
    rows: dict[Prompt, list[np.ndarray]] = {side: [] for side in every}
    runs = samples * len(every) if swap is None else sum(len(corrupt(side)) for side in every)
    with progress("Tracing", runs) as advance:
        for batch, pairs in paired(model, every, corrupt, sites, corrupted_sites, gradient=gradient):
            if gradient:
                restored = [estimated(pair, grid[pair.clean.prompt]) for pair in pairs]
                advance(len(pairs))
            else:
                restored = measured(batch, pairs, grid, hold, advance)
            for pair, logprobs in zip(pairs, restored, strict=True):
                rows[pair.clean.prompt].append(np.r_[pair.clean.logprob, pair.corrupted.logprob, logprobs])

    listed = [(prompt, cell) for prompt in prompts for cell in grid[prompt]]
    numbers = [pd.DataFrame(effects(p, np.array([rows[side] for side in sides[p]]))) for p in prompts]
    return prompt_table(
        prompts,
        [len(grid[prompt]) for prompt in prompts],
        site=[cell.site for _, cell in listed],
        layer=[cell.layer for _, cell in listed],
        position=[cell.positions[0] for _, cell in listed],
        token=[label(model, prompt, cell.positions) for prompt, cell in listed],
        role=[cell.role for _, cell in listed],
        **pd.concat(numbers, ignore_index=True),
    )
