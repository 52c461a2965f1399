"""The self-check that every model passes before it is used."""

from functools import partial
from itertools import product

import torch
from torch import Tensor
from transformer_lens.model_bridge.generalized_components import (
    JointQKVAttentionBridge,
    PositionEmbeddingsAttentionBridge,
)

from ffnmem.engine.batches import Batch
from ffnmem.engine.variants import Change, Variant
from ffnmem.model.kernels import project
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage, excerpts

_TEXT = "The quick brown fox jumps over the lazy dog."
# These take the order of tokens from their arguments alone. Others may hide a mask or a window inside.
_PACKABLE = (JointQKVAttentionBridge, PositionEmbeddingsAttentionBridge)


def check(model: Model) -> None:
    """Refuse a model whose neurons aren't where they should be, and find which shortcuts hold for it."""
    ids = next(excerpts(model, [_TEXT], length=8)).ids
    prompt = Passage(ids=ids, tokens=("",) * len(ids), answer=(len(ids) - 1,), targets=ids[:1])
    change = Change("neurons", model.n_layers // 2, (len(ids) - 3,), scale=-1.0)
    expected = _whole_pass(model, prompt, change)

    packable = not model.masked and isinstance(model.network.blocks[0].attn, _PACKABLE)
    for model.shares_prefix in (True, False) if packable else (False,):
        if _agrees(model, prompt, change, expected):
            return
    raise ValueError(f"{model.name} failed the self-check: its blocks, run apart, differ from a whole pass.")


def _whole_pass(model: Model, prompt: Passage, change: Change) -> Tensor:
    """Log-probabilities from an ordinary pass, in which activations times values must rebuild each FFN."""
    seen: dict[tuple[str, int], Tensor] = {}

    def note(site: str, layer: int, x: Tensor) -> Tensor:
        flat = x.reshape(len(prompt), -1).clone()
        if (site, layer) == (change.site, change.layer):
            flat[list(change.positions)] *= change.scale
        seen[site, layer] = flat
        return flat.view(x.shape)

    places = product(("neurons", "ffn"), range(model.n_layers))
    with model.network.hooks((site, layer, partial(note, site, layer)) for site, layer in places):  # type: ignore[misc]
        logits = model.network.whole(torch.tensor([prompt.ids], device=model.device))

    for layer in range(model.n_layers):
        failed = f"{model.name} failed the self-check in layer {layer}"
        if ("neurons", layer) not in seen or seen["neurons", layer].shape[1] != model.n_neurons:
            raise ValueError(
                f"{failed}: the hook before the down projection lacks {model.n_neurons} entries."
            )
        rebuilt = project(model.network.projection(layer, "mlp.out"), seen["neurons", layer])
        if not _close(model, rebuilt, seen["ffn", layer]):
            raise ValueError(f"{failed}: activations times values don't rebuild the FFN's output.")
    return logits[0, list(prompt.answer)].float().log_softmax(-1)


def _agrees(model: Model, prompt: Passage, change: Change, expected: Tensor) -> bool:
    """The variant must come out the same with others beside it, and with padding."""
    longer = Passage(
        ids=prompt.ids * 2, tokens=prompt.tokens * 2, answer=prompt.answer, targets=prompt.targets
    )
    batch = Batch(model, [prompt, longer])
    other = Change("neurons", 0, change.positions, scale=0.0)
    batch.keep_trunk()
    variants = [Variant(prompt, [other]), Variant(prompt, [other]), Variant(prompt, [change])]
    found = batch.run(variants, distribution=True)[-1].log_probs
    return found is not None and _close(model, found - found.mean(), expected - expected.mean())


def _close(model: Model, found: Tensor, expected: Tensor) -> bool:
    if not expected.isfinite().all():
        raise ValueError(f"{model.name} overflows in {model.dtype}. Load it in float32 or bfloat16.")
    tolerance = 2e-3 if model.dtype.itemsize >= 4 else 0.3
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())
