"""Targets: what an FFN's output must become for the model to give the new answer (Meng et al. 2022)."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ffnmem.editing.keys import shifting
from ffnmem.editing.training_prompts import Lesson, write_positions
from ffnmem.engine.batches import Batch
from ffnmem.engine.memory import cached_tokens
from ffnmem.engine.variants import Change, Objective, Outcome, Read, Variant
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage, Prompt
from ffnmem.model.screening import Screen
from ffnmem.progress import progress

KL_WEIGHT, NAMING_WEIGHT = 0.0625, 1.0
GOOD_LOSS = 0.05
# A step sees a third of a site's prompts, in turn, and at least this many.
FEWEST_PROMPTS = 3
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
    """One prompt's term in the loss: `weight` × its objective, by default the answer's log-probability.

    `positions` are the positions at which ROME and MEMIT shift the FFN's output.
    """

    prompt: Prompt
    positions: Sequence[int]
    weight: float
    objective: Objective | None = None

    def variant(self, changes: Sequence[Change], reads: Sequence[Read]) -> Variant:
        return Variant(self.prompt, changes, reads, objective=self.objective)

    def loss(self, outcome: Outcome) -> float:
        """The part of the loss that decides when to stop, which is the answer's alone."""
        return self.weight * outcome.logprob if self.objective is None else 0.0


@dataclass(frozen=True)
class Loss:
    """One site's loss: the mean of the `answers`' losses per token, plus the KL divergences in `kept`."""

    answers: Sequence[Term]
    kept: Sequence[Term]

    def terms(self, step: int | None = None) -> list[Term]:
        """All the terms, or the minibatch of one step."""
        chosen, total = self.answers, len(self.answers)
        if step is not None and total > FEWEST_PROMPTS:
            size = max(FEWEST_PROMPTS, total // 3)
            chosen = [self.answers[(step * size + n) % total] for n in range(size)]
        return [*(replace(term, weight=term.weight / len(chosen)) for term in chosen), *self.kept]


def losses(model: Model, lessons: Sequence[Lesson]) -> tuple[Batch[Prompt], list[Loss]]:
    """The batch that runs the lessons' prompts, and a loss for each group of prompts in `Lesson.sites`.

    The loss of a lesson's first group also has KL terms, which penalise any change in the predictions after
    the lesson's `essence` and `naming` prompts.
    """
    framed = {prompt: _with_frame(model, prompt) for lesson in lessons for prompt in lesson.prompts}
    weights = {prompt: KL_WEIGHT for lesson in lessons for prompt in lesson.essence}
    weights |= {prompt: NAMING_WEIGHT for lesson in lessons for prompt in lesson.naming}
    batch = Batch(model, [*framed.values(), *weights])
    kept = {}
    for prompt, outcome in zip(weights, batch.run(map(Variant, weights), distribution=True), strict=True):
        assert outcome.log_probs is not None
        kept[prompt] = Term(
            prompt, write_positions(prompt), weights[prompt], partial(_divergence, outcome.log_probs)
        )
    return batch, [
        Loss(
            [Term(framed[p], write_positions(p) if p.subject else (), -1 / len(p.targets)) for p in site],
            [kept[prompt] for prompt in (*lesson.essence, *lesson.naming) if site is lesson.sites[0]],
        )
        for lesson in lessons
        for site in lesson.sites
    ]


def _with_frame(model: Model, prompt: Prompt) -> Prompt:
    """A question's targets include the reply's words before the answer, which the model must still write."""
    if model.masked or prompt.reply_start is None or prompt.fact.reply is not None:
        return prompt
    frame = range(prompt.covering([(0, prompt.reply_start)])[-1], prompt.answer[0])
    written = [prompt.ids[position + 1] for position in frame]
    return replace(prompt, answer=(*frame, *prompt.answer), targets=(*written, *prompt.targets))


def _divergence(before: Tensor, _prompt: Passage, log_probs: Tensor) -> Tensor:
    return (log_probs.exp() * (log_probs - before)).sum(1).mean()


def descend(
    slopes: Slopes, radius: Float[Tensor, " row"], owner: Int[Tensor, " row"], width: int, steps: int
) -> Float[Tensor, "row model"]:
    """Minimise a loss over some vectors with Adam, from zero, with each row's norm clamped to its `radius`.

    Several independent problems are solved at once, and `owner` gives each row's problem.
    `slopes(rows, live)` returns each problem's loss and the gradient in the rows, where `live` marks the
    problems that are still running. A problem stops once its loss is below `GOOD_LOSS`.
    """
    # Rows are optimised in units of their radius, so that Adam's ε means the same in every model.
    unit = torch.zeros(len(radius), width)
    live = torch.ones(int(owner.max()) + 1, dtype=torch.bool)
    adam = torch.optim.Adam([unit], lr=STEP / math.sqrt(width))
    share = DECAY / owner.bincount()[owner, None]
    for _ in range(steps - 1):
        loss, gradient = slopes(unit * radius[:, None], live)
        live &= loss >= GOOD_LOSS
        if not live.any():
            break
        unit.grad = gradient * radius[:, None] + share * torch.nn.functional.normalize(unit, dim=1)
        before = unit.clone()
        adam.step()
        unit.copy_(torch.where(live[owner, None], unit.renorm(2, 0, 1.0), before))
    return unit * radius[:, None]


def find_shifts(
    screen: Screen, lessons: Sequence[Lesson], layers: Sequence[int], *, clamp: float, steps: int
) -> list[Float[Tensor, "site layer model"]]:
    """For each lesson and site, what to add to each layer's FFN output.

    Each of n layers adds at most `clamp` ÷ n × its output's length. The search may multiply in bfloat16.
    """
    shifts: list[Tensor] = []
    with progress("Finding the new values", len(lessons)) as advance, screen.ranking():
        for group in lesson_groups(screen.model, lessons):
            found = _shifts(screen.model, group, layers, clamp, steps)
            shifts += found.split([len(lesson.sites) for lesson in group])
            advance(len(group))
    return shifts


def _shifts(
    model: Model, lessons: Sequence[Lesson], layers: Sequence[int], clamp: float, steps: int
) -> Float[Tensor, "site layer model"]:
    batch, sites = losses(model, lessons)
    batch.keep_trunk()
    numbers = itertools.count()

    def slopes(rows: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        shifts, step = rows.view(len(sites), len(layers), -1), next(numbers)
        asked = [(row, term) for row in live.nonzero().flatten().tolist() for term in sites[row].terms(step)]
        variants = [
            term.variant(
                shifting(term.positions, layers, shifts[row]),
                [Read("ffn", layer, term.positions) for layer in layers],
            )
            for row, term in asked
        ]
        loss, gradient = torch.zeros(len(sites)), torch.zeros_like(shifts)
        for (row, term), outcome in zip(asked, batch.run(variants, gradient=True), strict=True):
            loss[row] += term.loss(outcome)
            gradient[row] += term.weight * torch.stack(outcome.gradients).sum(1).cpu()
        return loss, gradient.flatten(0, 1)

    firsts = [site.answers[0] for site in sites]
    reading = (term.variant((), [Read("ffn", n, term.positions[-1:]) for n in layers]) for term in firsts)
    lengths = torch.cat([torch.cat(own.values).norm(dim=1) for own in batch.run(reading, head=False)]).cpu()
    owners = torch.arange(len(sites)).repeat_interleave(len(layers))
    found = descend(slopes, clamp / len(layers) * lengths, owners, model.d_model, steps)
    return found.view(len(sites), len(layers), -1)


def lesson_groups(model: Model, lessons: Sequence[Lesson]) -> Iterator[list[Lesson]]:
    """Whole lessons, as many at a time as have unchanged passes that fit in half the memory budget."""
    most = cached_tokens(model)
    group: list[Lesson] = []
    prompts: list[Prompt] = []
    for lesson in lessons:
        own = [*lesson.prompts, *lesson.essence, *lesson.naming]
        if group and len(prompts + own) * max(map(len, prompts + own)) > most:
            yield group
            group, prompts = [], []
        group, prompts = [*group, lesson], prompts + own
    yield group
