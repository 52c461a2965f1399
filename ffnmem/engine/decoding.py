"""Let a causal model write: many texts at a time, with a key-value cache."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ffnmem.model.language_model import Model
from ffnmem.progress import progress

_MOST_ROWS = 128


def continuations(
    model: Model, openings: Sequence[Sequence[int]], length: int, *, seed: int | None = None
) -> list[list[int]]:
    """Up to `length` tokens after each opening: the likeliest or, given a `seed`, drawn from the model.

    A text stops before its end-of-text token, and at the model's context length.
    """
    longest = max(map(len, openings))
    length = min(length, model.vocabulary.context - longest + 1)
    draws = None
    if seed is not None:
        draws = torch.rand(len(openings), length, generator=torch.Generator().manual_seed(seed))
    cache_bytes = 2 * model.n_layers * model.d_model * model.dtype.itemsize * (longest + length)
    rows = max(1, min(_MOST_ROWS, model.memory // (2 * cache_bytes)))
    texts: list[list[int]] = []
    with model.network.running(), progress("Writing text", len(openings)) as advance:
        for start in range(0, len(openings), rows):
            part = slice(start, start + rows)
            texts += _write(model, openings[part], length, None if draws is None else draws[part])
            advance(len(openings[part]))
    end = model.vocabulary.tokenizer.eos_token_id
    return [text[: text.index(end)] if end in text else text for text in texts]


def _write(
    model: Model, openings: Sequence[Sequence[int]], length: int, draws: Float[Tensor, "row token"] | None
) -> list[list[int]]:
    """Padding goes on the left, so that every row's next token is in the last column."""
    width = max(map(len, openings))
    ids = torch.tensor([[0] * (width - len(own)) + list(own) for own in openings], device=model.device)
    real = torch.tensor([[0] * (width - len(own)) + [1] * len(own) for own in openings], device=model.device)
    positions = (real.cumsum(1) - 1).clamp(min=0)
    cache, written = None, []
    for step in range(length):
        output = model.network.hf(
            input_ids=ids,
            attention_mask=real,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        # A head may be padded past the tokenizer's last token.
        logits = output.logits[:, -1, : len(model.vocabulary.tokenizer)].float()
        ids = logits.argmax(1, keepdim=True) if draws is None else _draw(logits, draws[:, step])
        cache, positions = output.past_key_values, positions[:, -1:] + 1
        real = torch.cat([real, real[:, -1:]], dim=1)
        written.append(ids)
    return torch.cat(written, dim=1).tolist()


def _draw(logits: Float[Tensor, "row vocabulary"], uniform: Float[Tensor, " row"]) -> Int[Tensor, "row 1"]:
    """Inverse-transform sampling: one random number a token, whatever the device or the batch."""
    cumulative = logits.softmax(1).cumsum(1)
    return torch.searchsorted(cumulative, uniform.to(logits.device)[:, None] * cumulative[:, -1:])
