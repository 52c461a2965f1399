"""Trace the residual stream, the FFN and attention, by layer and token."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd

from ffnmem.engine.results import prompt_table
from ffnmem.facts.fact import Facts
from ffnmem.interventions.windows import windows
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import At, Prompt, encode
from ffnmem.progress import progress
from ffnmem.tracing.corruption import Swap, corruption
from ffnmem.tracing.grid import cells, label, roles
from ffnmem.tracing.pairs import effects, paired
from ffnmem.tracing.restoring import estimated, measured
from ffnmem.validation import check_choice, check_result, chosen

SITES: tuple[Site, ...] = ("residual", "ffn", "attention")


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
    `window` layers around l, by default a fifth of the depth.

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
    prompts = encode(model, facts)
    corrupt = corruption(model, prompts, samples=samples, noise=noise, swap=swap, seed=seed)
    check_result(len(sites) * model.n_layers * sum(len(prompt.positions(at)) for prompt in prompts))
    grid = {}
    for prompt in prompts:
        named = roles(prompt, masked=model.masked)
        grid[prompt] = cells({p: named[p] for p in prompt.positions(at)}, sites, spans, by_role=by_role)

    gradient = method == "gradient"
    corrupted_sites = sites if gradient else [hold] if hold else []
    rows: dict[Prompt, list[np.ndarray]] = {prompt: [] for prompt in prompts}
    runs = samples * len(prompts) if swap is None else sum(len(corrupt(prompt)) for prompt in prompts)
    with progress("Tracing", runs) as advance:
        for batch, pairs in paired(model, prompts, corrupt, sites, corrupted_sites, gradient=gradient):
            if gradient:
                restored = [estimated(pair, grid[pair.clean.prompt]) for pair in pairs]
                advance(len(pairs))
            else:
                restored = measured(batch, pairs, grid, hold, advance)
            for pair, logprobs in zip(pairs, restored, strict=True):
                rows[pair.clean.prompt].append(np.r_[pair.clean.logprob, pair.corrupted.logprob, logprobs])

    listed = [(prompt, cell) for prompt in prompts for cell in grid[prompt]]
    numbers = [effects(np.stack(rows[prompt])) for prompt in prompts]
    return prompt_table(
        prompts,
        [len(grid[prompt]) for prompt in prompts],
        site=[cell.site for _, cell in listed],
        layer=[cell.layer for _, cell in listed],
        position=[cell.positions[0] for _, cell in listed],
        token=[label(model, prompt, cell.positions) for prompt, cell in listed],
        role=[cell.role for _, cell in listed],
        **{name: np.concatenate([own[name] for own in numbers]) for name in numbers[0]},
    )
