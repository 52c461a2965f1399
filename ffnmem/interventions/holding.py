"""Hold a mixture's routing, to tell what a change does through the neurons from what it does by rerouting."""

from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import lru_cache

from ffnmem.engine.batches import Batch
from ffnmem.engine.variants import Change, Read, Steps, Variant
from ffnmem.interventions.base import Intervention
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage
from ffnmem.model.scope import isolated

_PASSAGES_KEPT = 4096


@dataclass(frozen=True)
class HoldRouting(Intervention):
    """Give each token the experts and routing weights that it has in the unchanged model.

    The unchanged model is the model without the other interventions of the same list, and without any that
    are applied later. Newly generated tokens have no such routing, so the router chooses their experts as
    usual.
    """

    reads_unchanged = True

    def steps(self, model: Model) -> Steps:
        layers, unchanged = routed_layers(model, "HoldRouting"), copy_context()

        @isolated
        def held(passage: Passage) -> list[Change]:
            alone, positions = replace(passage), range(len(passage))
            reads = [Read("routing", layer, positions) for layer in layers]
            (outcome,) = Batch(model, [alone]).run([Variant(alone, reads=reads)], head=False)
            return [
                Change("routing", layer, positions, scale=0.0, shift=weights)
                for layer, weights in zip(layers, outcome.values, strict=True)
            ]

        return lru_cache(_PASSAGES_KEPT)(lambda passage: unchanged.copy().run(held, passage))


def routed_layers(model: Model, verb: str) -> list[int]:
    if not model.n_experts:
        raise ValueError(f"{verb} needs a mixture of experts, and {model.name} is dense.")
    return [layer for layer, ffn in enumerate(model.network.ffns) if ffn.n_experts]
