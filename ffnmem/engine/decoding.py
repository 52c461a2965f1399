"""Let a model write, under the interventions in force: many texts at a time, with a KV cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ffnmem.engine.batches import run
from ffnmem.engine.memory import cached_tokens
from ffnmem.engine.openings import Opening, opening_of
from ffnmem.engine.packing import Layout
from ffnmem.engine.schedule import cost_of_a_pass
from ffnmem.engine.taps import Taps
from ffnmem.engine.uploads import Uploads
from ffnmem.engine.variants import Change, Step, Variant, in_force, within
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage
from ffnmem.model.scope import overriding
from ffnmem.progress import progress

_MOST_ROWS = 128
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
# Given a count in place of a slice, Gemma 4 would hide the other positions from its last layers' hooks.
_LAST = slice(-1, None)


def continuations(
    model: Model, prompts: Sequence[Passage], length: int, *, seed: int | None = None
) -> list[list[int]]:
    """What the model writes in the place of each prompt's answer, or after a prompt that has none.

    A masked model fills its masks one at a time, from the left. A causal model writes up to `length` tokens:
    the likeliest or, given a `seed`, samples. It stops before an end-of-text token, or at its context's end.
    """
    if model.masked:
        return _fill_masks(model, prompts)
    model.require("generation", "Writing text")
    sizes = [prompt.answer[0] + 1 if prompt.answer else len(prompt) for prompt in prompts]
    lengths = np.minimum(length, model.vocabulary.context - np.array(sizes, dtype=int) + 1)
    # Each prompt as it will be: the positions that predict the new tokens are its answer's.
    whole = [
        replace(p, ids=p.ids[:size] + (0,) * (n - 1), answer=tuple(range(size - 1, size - 1 + n)))
        for p, size, n in zip(prompts, sizes, lengths.tolist(), strict=True)
    ]
    draws = None
    if seed is not None:
        draws = torch.rand(len(whole), length, generator=torch.Generator().manual_seed(seed))
    rows = max(1, min(_MOST_ROWS, cached_tokens(model) // max(map(len, whole), default=1)))
    texts: list[list[int]] = []
    with model.network.running(), progress("Writing text", len(whole)) as advance:
        for start in range(0, len(whole), rows):
            part = slice(start, start + rows)
            texts += _write(model, whole[part], None if draws is None else draws[part])
            advance(len(whole[part]))
    return texts


def _fill_masks(model: Model, prompts: Sequence[Passage]) -> list[list[int]]:
    ids = [list(prompt.ids) for prompt in prompts]
    for mask in range(max((len(prompt.answer) for prompt in prompts), default=0)):
        unfilled = [(p, own) for p, own in zip(prompts, ids, strict=True) if mask < len(p.answer)]
        outcomes = run(model, [Variant(replace(p, ids=tuple(own))) for p, own in unfilled], ranks=True)
        for (prompt, own), outcome in zip(unfilled, outcomes, strict=True):
            own[prompt.answer[mask]] = outcome.prediction[mask]
    return [[own[position] for position in p.answer] for p, own in zip(prompts, ids, strict=True)]


def _write(
    model: Model, prompts: Sequence[Passage], draws: Float[Tensor, "row token"] | None
) -> list[list[int]]:
    """Padding goes on the left, after any shared opening, so that all rows end in the last column."""
    network, device = model.network, model.device
    sizes, lengths = np.array([(prompt.answer[0] + 1, len(prompt)) for prompt in prompts]).T
    padding, numbers, width = sizes.max() - sizes, np.arange(len(prompts)), int(sizes.max())
    columns = np.arange(width + max(len(prompt.answer) for prompt in prompts) - 1) - padding[:, None]
    cache, start = _shared_opening(model, prompts, columns.shape[1])
    real = torch.as_tensor((columns >= start) | (np.arange(columns.shape[1]) < start), device=device).long()
    columns[:, :start] = np.arange(start)
    positions = torch.as_tensor(columns.clip(0, lengths[:, None] - 1), device=device)
    ids = torch.tensor(
        [(0,) * n + p.ids[start : width - n] for p, n in zip(prompts, padding, strict=True)], device=device
    )
    steps, ends = [list(_steps(model, prompt)) for prompt in prompts], model.end_tokens
    texts: list[list[int]] = [[] for _ in prompts]
    writing = set(range(len(prompts)))
    for step, stop in enumerate(range(width, columns.shape[1] + 1)):
        queries, taps = positions[:, start:stop], Taps(model)
        offset = numbers * (stop - start) + padding - start
        rows = Layout(Uploads(device), offset, queries.contiguous, positions[:, :stop].contiguous)
        for row in writing:
            taps.add(row, within(steps[row], start - padding[row], stop - padding[row]))
        hooks = [hook for layer in list(taps.sites) for hook in taps.hooks(layer, rows)]
        cutting = (
            (network.blocks[layer], partial(_cut, model, layer, taps.masker(layer, rows)))
            for layer in taps.cuts
        )
        with network.hooks(hooks), overriding(cutting):
            inputs = {"input_ids": ids, "attention_mask": real[:, :stop], "position_ids": queries}
            output = network.hf(**inputs, past_key_values=cache, use_cache=True, logits_to_keep=_LAST)
        # A head may be padded past the tokenizer's last token.
        logits = output.logits[:, -1, : len(model.vocabulary.tokenizer)].float().to(device)
        ids = logits.argmax(1, keepdim=True) if draws is None else _draw(logits, draws[:, step])
        cache, start, tokens = output.past_key_values, stop, ids.flatten().tolist()
        writing = {row for row in writing if step < len(prompts[row].answer) and tokens[row] not in ends}
        for row in writing:
            texts[row].append(tokens[row])
        if not writing:
            break
    return texts


def _shared_opening(model: Model, prompts: Sequence[Passage], columns: int) -> tuple[Any, int]:
    """A KV cache of the unchanged prefix that all the prompts share, and its length, or else (None, 0)."""
    openings, config = (
        [opening_of(model, Variant(p)) for p in prompts],
        model.network.hf.config.get_text_config(),
    )
    length = min(Opening(openings[0].ids).in_common(own) for own in openings)
    # A sliding window would count the padding that follows the opening.
    windows = (getattr(config, name, None) or columns for name in _WINDOWS)
    if (len(prompts) - 1) * length <= cost_of_a_pass(model) or min(windows) < columns or model.hooked:
        return None, 0
    ids = torch.tensor([prompts[0].ids[:length]], device=model.device)
    cache = model.network.hf(input_ids=ids, use_cache=True, logits_to_keep=_LAST).past_key_values
    cache.batch_repeat_interleave(len(prompts))
    return cache, length


def _steps(model: Model, prompt: Passage) -> Iterator[Step]:
    """The steps of the applied interventions. Fixed routing covers only the prompt, and not new tokens."""
    for step in in_force(model, prompt):
        holds = isinstance(step, Change) and step.site == "routing"
        yield from within([step], 0, prompt.answer[0] + 1) if holds else [step]


def _cut(model: Model, layer: int, masker: Callable[[Tensor], Tensor], /, *args: Any, **kwargs: Any) -> Any:
    """Run a block with the cuts in its mask, which the model may pass by name or by place."""
    block, placed = model.network.blocks[layer], dict(zip(model.network.argument_names, args, strict=False))
    holder = placed if "attention_mask" in placed else kwargs
    holder["attention_mask"] = masker(holder["attention_mask"])
    return type(block).forward(block, *placed.values(), **kwargs)


def _draw(logits: Float[Tensor, "row vocabulary"], uniform: Float[Tensor, " row"]) -> Int[Tensor, "row 1"]:
    """Inverse-transform sampling: one random number a token, whatever the device or the batch."""
    cumulative = logits.softmax(1).cumsum(1)
    return torch.searchsorted(cumulative, uniform.to(logits.device)[:, None] * cumulative[:, -1:])
