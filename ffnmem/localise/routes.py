"""Follow a transplant to the answer's position: which heads and neurons change there, and which matter.

To hold a unit is to freeze it, under the transplant, at the activation that it has without the transplant.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.batches import Batch
from ffnmem.engine.reading import States, by_site, every_layer
from ffnmem.engine.variants import SITES, Outcome, Variant, change_units, entries
from ffnmem.interventions.base import Fixed, applied
from ffnmem.localise.chance import matched_random
from ffnmem.localise.erasure import Choice
from ffnmem.localise.swaps import Bench, Swap
from ffnmem.model.language_model import Model
from ffnmem.units import Kind, Pairs, count, existing


def few_heads(model: Model) -> int:
    """What counts as few heads: twelve, or in a small model an eighth of them."""
    return max(1, min(12, model.n_layers * model.n_heads // 8))


@dataclass(frozen=True)
class Recorded:
    """One run: its outcome, and the heads' and neurons' activations and gradients at the answer."""

    outcome: Outcome
    values: States
    gradients: States


class Route:
    """Two recorded runs of each peer's prompt: `base` is unchanged, and `moved` has `neurons` transplanted.

    The engine caches its passes with the transplant applied. A further change at the answer therefore
    recomputes only the answer's tokens, from the changed layer up.
    """

    def __init__(
        self, bench: Bench, swaps: Sequence[Swap], neurons: Pairs, *, gradient: bool = False
    ) -> None:
        self.model, self.bench, self.swaps, self.neurons = bench.model, bench, swaps, neurons
        self.transplant = Fixed({swap.base: bench.transplant(swap, neurons) for swap in swaps})
        self._batch, sites = Batch(self.model, [swap.base for swap in swaps]), list(SITES.values())
        variants = [Variant(s.base, reads=every_layer(self.model, s.base.answer, *sites)) for s in swaps]

        def recorded(outcomes: Iterable[Outcome]) -> dict[Swap, Recorded]:
            return {
                swap: Recorded(
                    o,
                    by_site(self.model, sites, o.values),
                    by_site(self.model, sites if gradient else (), o.gradients),
                )
                for swap, o in zip(swaps, outcomes, strict=True)
            }

        self.base = recorded(bench.batch.run(variants, gradient=gradient))
        self.moved = recorded(self.run(variants, gradient=gradient, keep=True))

    def run(self, variants: Iterable[Variant], **wanted: bool) -> list[Outcome]:
        """Run variants of the peers' prompts, with the transplant in place."""
        with applied(self.model, self.transplant):
            return self._batch.run(variants, **wanted)

    def gap(self, swap: Swap, kind: Kind) -> Float[Tensor, "layer position entry"]:
        return self.moved[swap].values[SITES[kind]] - self.base[swap].values[SITES[kind]]

    def by_unit(self, kind: Kind, x: Float[Tensor, "layer position entry"]) -> Float[Tensor, "layer unit"]:
        return x.sum(1).unflatten(-1, (count(self.model, kind), -1)).sum(-1).cpu()

    def estimates(self, kind: Kind) -> Float[Tensor, "layer unit"]:
        """The nats that each unit's change adds to the answer, by the mean of both runs' gradients."""
        site = SITES[kind]
        slopes = {s: (self.moved[s].gradients[site] + self.base[s].gradients[site]) / 2 for s in self.swaps}
        return torch.stack([self.by_unit(kind, self.gap(s, kind) * slopes[s]) for s in self.swaps]).mean(0)

    def setting(self, swap: Swap, kind: Kind, units: Pairs, to: Recorded) -> Variant:
        """The peer's prompt, with the units at the answer given their activations in a recorded run."""
        own, site = entries(self.model, kind, units), SITES[kind]
        return Variant(swap.base, change_units(own, swap.base.answer, shift=to.values[site], site=site))

    def holding(self, kind: Kind, units: Pairs) -> list[Outcome]:
        """Each transplanted run, with the units held at what they are without the transplant."""
        return self.run(self.setting(swap, kind, units, self.base[swap]) for swap in self.swaps)

    def effects(self, kind: Kind, units: Pairs) -> np.ndarray:
        """The mean fall of the answer's log-probability when each of the units alone is held. It is exact."""
        held = self.run(self.setting(s, kind, unit[None], self.base[s]) for s in self.swaps for unit in units)
        after = np.reshape([outcome.logprob for outcome in held], (len(self.swaps), -1))
        return np.mean([self.moved[swap].outcome.logprob for swap in self.swaps]) - after.mean(0)

    def best(self, kind: Kind, k: int) -> tuple[Choice, np.ndarray]:
        """The `k` with the largest exact effects among twice as many candidates, and their estimates."""
        real = torch.from_numpy(existing(self.model, kind))
        candidates = Choice.best(self.estimates(kind).where(real, -torch.inf), 2 * k)
        effects = self.effects(kind, candidates.units)
        order = np.argsort(-effects, kind="stable")[:k]
        return Choice(candidates.units[order], effects[order]), candidates.scores[order]

    def random(self, kind: Kind, units: Pairs, rng: np.random.Generator) -> Pairs:
        """Other units of the same layers, which the transplant changes about as much."""
        sizes = torch.stack([self.by_unit(kind, self.gap(swap, kind).abs()) for swap in self.swaps]).mean(0)
        return matched_random(sizes.numpy(), units, 1, rng)[0]
