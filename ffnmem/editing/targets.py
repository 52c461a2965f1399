"""Targets: what an FFN's output must become for the model to give the new answer (Meng et al. 2022)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ffnmem.editing.training_prompts import Lesson, write_at
from ffnmem.engine.batches import Batch
from ffnmem.engine.memory import cached_tokens
from ffnmem.engine.variants import Change, Objective, Outcome, Read, Variant
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage, Prompt
from ffnmem.progress import progress

KL_WEIGHT = 0.0625
GOOD_LOSS = 0.05
# The paper's rate of 0.5 and its decay of 0.5 ÷ |output|² suit GPT-2's scale alone. These are their values
# in gpt2-medium's layer 8, as shares of the clamp's radius, so that they carry over to any model.
STEP = 0.23
DECAY = 0.065

Slopes = Callable[
    [Float[Tensor, "row model"], Bool[Tensor, " owner"]],
    tuple[Float[Tensor, " owner"], Float[Tensor, "row model"]],
]


@dataclass(frozen=True, eq=False)
class Term:
    """One prompt's part of the loss: `weight` × its objective, by default the answer's log-probability."""

    prompt: Prompt
    weight: float
    objective: Objective | None = None

    def variant(self, changes: Sequence[Change], reads: Sequence[Read]) -> Variant:
        return Variant(self.prompt, changes, reads, objective=self.objective)

    def loss(self, outcome: Outcome) -> float:
        return self.weight * (outcome.logprob if self.objective is None else outcome.objective)


def terms(batch: Batch[Prompt], lessons: Sequence[Lesson]) -> list[list[Term]]:
    """The loss at each of the lessons' sites.

    It is the new answer's mean loss per token and, at a lesson's first site, the KL divergence of the
    prediction after "{subject} is a" from what it was.
    """
    essences = [prompt for lesson in lessons for prompt in lesson.essence]
    outcomes = batch.run(map(Variant, essences), distribution=True)
    kept = {
        prompt: Term(prompt, KL_WEIGHT, partial(_divergence, outcome.log_probs))  # type: ignore[arg-type]
        for prompt, outcome in zip(essences, outcomes, strict=True)
    }
    return [
        [Term(prompt, -1 / (len(site) * len(prompt.targets))) for prompt in site]
        + [kept[prompt] for prompt in lesson.essence if site is lesson.sites[0]]
        for lesson in lessons
        for site in lesson.sites
    ]


def _divergence(before: Tensor, _prompt: Passage, log_probs: Tensor) -> Tensor:
    return (log_probs.exp() * (log_probs - before)).sum(1).mean()


def descend(
    slopes: Slopes, radius: Float[Tensor, " row"], owner: Int[Tensor, " row"], width: int, steps: int
) -> Float[Tensor, "row model"]:
    """Minimise with Adam from zero, with each row clamped to its radius. Owners are separate problems.

    `slopes(rows, live)` gives the live owners' losses, and the gradient. An owner stops at a good loss.
    """
    # Rows are optimised in units of their radius, so that Adam's ε means the same in every model.
    unit = torch.zeros(len(radius), width)
    live = torch.ones(int(owner.max()) + 1, dtype=torch.bool)
    adam = torch.optim.Adam([unit], lr=STEP / math.sqrt(width))
    share = DECAY / owner.bincount()[owner, None]
    for _ in range(steps - 1):
        loss, gradient = slopes(unit * radius[:, None], live)
        live &= loss.index_add(0, owner, share[:, 0] * unit.norm(dim=1)) >= GOOD_LOSS
        if not live.any():
            break
        unit.grad = gradient * radius[:, None] + share * torch.nn.functional.normalize(unit, dim=1)
        before = unit.clone()
        adam.step()
        unit.copy_(torch.where(live[owner, None], unit.renorm(2, 0, 1.0), before))
    return unit * radius[:, None]


def find_shifts(
    model: Model, lessons: Sequence[Lesson], layer: int, *, clamp: float, steps: int
) -> list[Float[Tensor, "site model"]]:
    """For each lesson, what to add to the layer's FFN output at each site: at most `clamp` × its length."""
    shifts: list[Tensor] = []
    with progress("Finding the new values", len(lessons)) as advance:
        for group, batch in lesson_batches(model, lessons):
            found = _shifts(batch, group, layer, clamp, steps)
            shifts += found.split([len(lesson.sites) for lesson in group])
            advance(len(group))
    return shifts


def _shifts(
    batch: Batch[Prompt], lessons: Sequence[Lesson], layer: int, clamp: float, steps: int
) -> Float[Tensor, "site model"]:
    batch.keep_trunk()
    sites = terms(batch, lessons)

    def slopes(shifts: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        asked = [(row, term) for row in live.nonzero().flatten().tolist() for term in sites[row]]
        variants = [
            term.variant(
                [Change("ffn", layer, [write_at(term.prompt)], shift=shifts[row])],
                [Read("ffn", layer, [write_at(term.prompt)])],
            )
            for row, term in asked
        ]
        loss, gradient = torch.zeros(len(sites)), torch.zeros_like(shifts)
        for (row, term), outcome in zip(asked, batch.run(variants, gradient=True), strict=True):
            loss[row] += term.loss(outcome)
            gradient[row] += term.weight * outcome.gradients[0][0].cpu()
        return loss, gradient

    firsts = [site[0].prompt for site in sites]
    states = batch.run(Variant(prompt, reads=[Read("ffn", layer, [write_at(prompt)])]) for prompt in firsts)
    radius = clamp * torch.cat([outcome.values[0] for outcome in states]).norm(dim=1).cpu()
    return descend(slopes, radius, torch.arange(len(sites)), batch.model.d_model, steps)


def lesson_batches(model: Model, lessons: Sequence[Lesson]) -> Iterator[tuple[list[Lesson], Batch[Prompt]]]:
    """Whole lessons, as many at a time as have unchanged passes that fit in half the memory budget."""
    most = cached_tokens(model)
    group: list[Lesson] = []
    prompts: list[Prompt] = []
    for lesson in lessons:
        own = [*lesson.prompts, *lesson.essence]
        if group and len(prompts + own) * max(map(len, prompts + own)) > most:
            yield group, Batch(model, prompts)
            group, prompts = [], []
        group, prompts = [*group, lesson], prompts + own
    yield group, Batch(model, prompts)
