"""The self-check at load: compare the engine with the model's own forward pass, and note what works."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge.generalized_components import (
    JointQKVAttentionBridge,
    PositionEmbeddingsAttentionBridge,
)

from ffnmem.engine.batches import Batch, run
from ffnmem.engine.decoding import continuations
from ffnmem.engine.variants import Change, Cut, Read, Variant
from ffnmem.model.ffn import unwrapped
from ffnmem.model.kernels import is_projection, project
from ffnmem.model.language_model import Model
from ffnmem.model.network import Network, Site, Wiring
from ffnmem.model.prompts import Passage
from ffnmem.model.scope import hooking, overriding, scope_weights, scoped

# These take the order of tokens from their arguments alone. Others may hide a mask or a window inside.
_PACKABLE = (JointQKVAttentionBridge, PositionEmbeddingsAttentionBridge)
# What a model's code raises when it is called in a way that it wasn't written for.
MISUSE = (AttributeError, TypeError, LookupError, RuntimeError)
_LENGTHS = (7, 10)
# Relative errors. Rounding can tip a router's choice between two experts that tie.
_TOLERANCE, _ROUTED_TOLERANCE = 2e-3, 2e-2

Seen = dict[tuple[str, int], Tensor]


@dataclass(frozen=True)
class Reference:
    """Two inputs with no token or length in common, and the logits that the model gives at their answers."""

    prompts: list[Passage]
    logits: list[Float[Tensor, "answer vocabulary"]]

    @classmethod
    def of(cls, model: Any, tokenizer: Any) -> "Reference":
        """From the model's own forward pass, in fp32."""
        ordinary = np.setdiff1d(range(len(tokenizer)), [*tokenizer.added_tokens_decoder])
        words = np.random.default_rng(0).permutation(np.resize(ordinary, max(len(ordinary), sum(_LENGTHS))))
        prompts = []
        for own in np.split(words, np.cumsum(_LENGTHS))[:-1]:
            ids = tuple(own.tolist())
            prompts.append(Passage(ids=ids, tokens=("",) * len(ids), answer=(len(ids) - 1,), targets=ids[:1]))
        modules: list[Any] = list(torch.nn.Module.modules(model))
        scope_weights(modules)
        halves = [(m, partial(project, m)) for m in modules if is_projection(m) and m.weight.itemsize < 4]
        device = model.get_input_embeddings().weight.device
        with torch.no_grad(), scoped(widened=True), overriding(halves):
            outputs = [
                model(input_ids=torch.tensor([p.ids], device=device), use_cache=False) for p in prompts
            ]
        return cls(prompts, [output.logits[0, -1:].to(device) for output in outputs])

    @classmethod
    def of_bridge(cls, network: Network, tokenizer: Any) -> "Reference":
        """A user's bridge has no plain model left. Its experts at least are run by their own code."""
        ffns = (mixture.ffn.module for mixture in network.mixtures.values())
        with network.running(), overriding((ffn, partial(type(ffn).forward, ffn)) for ffn in ffns):
            return cls.of(network.hf, tokenizer)


def check(model: Model, reference: Reference) -> None:
    """Refuse a model that the engine gets wrong, and find which shortcuts and which verbs hold for it."""
    network, (short, long) = model.network, reference.prompts
    if not all(logits.isfinite().all() for logits in reference.logits):
        raise ValueError(f"{model.name} failed the self-check: its logits are not finite.")
    layer = model.n_layers // 2
    change = Change("ffn" if layer in network.mixtures else "neurons", layer, (len(short) - 3,), scale=-1.0)
    logits, seen = _whole_pass(model, short, change)
    _check_neurons(model, seen)
    _find_wiring(model, seen)

    other = Change("neurons", 0, change.positions, scale=0.0)
    variants = [Variant(short), Variant(long), Variant(short, [change]), *[Variant(short, [other])] * 2]
    expected = [*reference.logits, logits]
    if not _agrees(model, variants, expected):
        raise ValueError(f"{model.name} failed the self-check: run block by block, it gives other logits.")
    packable = not network.recurrent and (model.masked or isinstance(network.blocks[0].attn, _PACKABLE))
    shortcuts = [(True, not model.masked, True)] * packable + [(False, False, True), (False, False, False)]
    for model.shares_rows, model.shares_prefix, model.shares_layers in shortcuts:
        with suppress(*MISUSE):
            if not model.shares_layers or _agrees(model, variants, expected):
                break
    _check_inputs(model, short, reference.logits[0])
    if not model.masked:
        _check_generation(model, reference.prompts)
    _check_ffns(model)


def _whole_pass(model: Model, prompt: Passage, change: Change) -> tuple[Tensor, Seen]:
    """The logits at the answer after an ordinary pass with the change, and each block's parts."""
    network, layers = model.network, range(model.n_layers)
    seen: Seen = {}

    def note(site: str, layer: int, x: Tensor) -> Tensor:
        flat = x.reshape(len(prompt), -1).clone()
        if (site, layer) == (change.site, change.layer):
            flat[list(change.positions)] *= change.scale
        seen[site, layer] = flat.clone()
        return flat.view(x.shape)

    sites: list[Site] = ["input", "attention", "ffn_input", "ffn", "residual"]
    places = list(product(sites if network.parallel else [*sites, "middle"], layers))
    places += [("neurons", layer) for layer in layers if layer not in network.mixtures]
    sides = [(side, partial(note, "side", n)) for n in layers if (side := network.side_input(n))]
    with network.hooks((site, layer, partial(note, site, layer)) for site, layer in places), hooking(sides):
        logits = network.whole(torch.tensor([prompt.ids], device=model.device))
    return logits[0, list(prompt.answer)].to(model.device), seen


def _check_neurons(model: Model, seen: Seen) -> None:
    """A mixture's output is computed from its activations, so the logits check those."""
    for layer in sorted(set(range(model.n_layers)) - model.network.mixtures.keys()):
        failed = f"{model.name} failed the self-check in layer {layer}"
        if ("neurons", layer) not in seen or seen["neurons", layer].shape[1] != model.n_neurons:
            raise ValueError(
                f"{failed}: the hook before the down projection lacks {model.n_neurons} entries."
            )
        if not _close(project(model.network.ffns[layer].down, seen["neurons", layer]), seen["ffn", layer]):
            raise ValueError(f"{failed}: activations times values don't rebuild the FFN's output.")


def _find_wiring(model: Model, seen: Seen) -> None:
    for layer in range(model.n_layers):
        with model.network.running():
            wiring = _wiring(model, layer, {site: x for (site, n), x in seen.items() if n == layer})
        if wiring is None:
            model.refusals["parts"] = (
                f"the output of block {layer} isn't rebuilt from the stream and the FFN's"
            )
        model.network.wiring[layer] = wiring or Wiring()
    if model.n_experts:  # Some experts may lie outside the mixture, where no verb would see them.
        model.require("parts", "Every verb")


def _wiring(model: Model, layer: int, seen: dict[str, Tensor]) -> Wiring | None:
    """The form that rebuilds the block's output from its parts, if there is one."""
    block, ffn, output = model.network.blocks[layer], seen["ffn"], seen["residual"]
    last, after = (unwrapped(block.submodules.get(name)) for name in ("ln2", "ln2_post"))
    stream = seen["input"] + seen["attention"] if model.network.parallel else seen["middle"]
    added = output / getattr(block.original_component, "layer_scalar", 1.0) - seen.get("side", 0.0) - stream
    written = ffn if after is None else after(ffn)
    scale = float(((added * written).sum() / written.square().sum()).nan_to_num(1.0, 1.0, 1.0))
    for guess in (1.0, scale):
        if (added - guess * written).norm() <= _TOLERANCE * added.norm() + 1e-6 * stream.norm():
            return Wiring(after, guess, more=not _close(stream + guess * written, output))
    rebuilds = last is not None and _close(last(seen["ffn_input"] + ffn), output)
    return Wiring(last, post_norm=True) if rebuilds else None


def _agrees(model: Model, variants: Sequence[Variant], expected: Sequence[Tensor]) -> bool:
    """The first variants must give the expected logits with others beside them, and with padding."""
    batch = Batch(model, list(dict.fromkeys(variant.prompt for variant in variants)))
    batch.keep_trunk()
    found = batch.run(variants, distribution=True)
    return all(_same(model, one.log_probs, logits) for one, logits in zip(found, expected, strict=False))


def _check_inputs(model: Model, prompt: Passage, logits: Tensor) -> None:
    """Noise must change the answer, and a position that attends to no other must not depend on them."""
    embeddings = model.embeddings(prompt.ids)
    noisy = replace(prompt, noise=3 * embeddings.roll(1, 0).roll(1, 1))
    variants = [Variant(noisy)]
    if not model.network.recurrent:
        cuts = [Cut(layer, prompt.answer, range(len(prompt))) for layer in range(model.n_layers)]
        unlike = replace(prompt, ids=(*prompt.ids[-3:-2] * (len(prompt) - 1), prompt.ids[-1]))
        variants += [Variant(own, cuts=cuts) for own in (prompt, unlike)]
    shaken, *cut = (outcome.log_probs for outcome in run(model, variants, distribution=True))
    if _same(model, shaken, logits, 1e-4):
        model.refusals["noise"] = "noise on its embeddings doesn't change its output. Corrupt with swap="
    if model.network.recurrent:
        layers = ", ".join(map(str, sorted(model.network.recurrent)))
        model.refusals["cuts"] = (
            f"layers {layers} have linear attention, which has no pairs of positions to block"
        )
    elif not _same(model, cut[0], cut[1]):
        model.refusals["cuts"] = "its positions still read each other when its attention is masked"


def _check_generation(model: Model, prompts: Sequence[Passage]) -> None:
    """Padding on the left and the KV cache must leave the last block's output as it is."""
    last, states = model.n_layers - 1, []
    try:
        with model.network.hooks([("residual", last, lambda x: states.append(x[:, -1].clone()))]):
            texts = continuations(model, prompts, 2)
    except MISUSE as error:
        model.refusals["generation"] = f"it fails with padding or a KV cache ({error})"
        return
    longer = [replace(p, ids=p.ids + tuple(text[:1])) for p, text in zip(prompts, texts, strict=True)]
    variants = [Variant(p, reads=[Read("residual", last, range(p.answer[0], len(p)))]) for p in longer]
    found = torch.stack(states, dim=1).to(model.device)
    for own, outcome in zip(found, Batch(model, longer).run(variants, head=False), strict=True):
        if not _close(own[: len(outcome.values[0])], outcome.values[0], _tolerance(model)):
            model.refusals["generation"] = "padding or its KV cache changes what it computes"


def _check_ffns(model: Model) -> None:
    if model.n_experts:
        model.refusals["dense"] = "it is a mixture of experts, with no single FFN in a layer"
    elif model.network.mixtures:
        model.refusals["dense"] = "its FFNs differ in width"
    for ffn in model.network.ffns:
        if ffn.n_experts and ffn.experts.has_gate:
            # Whether the two sides are concatenated or interleaved, the gate is 1 here and the other side 0.
            sides = torch.tensor([1.0, 0.0], device=ffn.value_weights[0].device)
            if ffn.experts._apply_gate(sides).any():
                model.refusals["gating"] = "its activations are not a product of a gate and an expansion"


def _tolerance(model: Model) -> float:
    return _ROUTED_TOLERANCE if model.n_experts else _TOLERANCE


def _same(model: Model, found: Any, expected: Any, tolerance: float | None = None) -> bool:
    """Whether two sets of logits or log-probabilities differ only by a constant."""
    return _close(found - found.mean(), expected - expected.mean(), tolerance or _tolerance(model))


def _close(found: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    return bool((found - expected).norm() <= tolerance * expected.norm())
