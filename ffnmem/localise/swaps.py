"""Pairs of prompts that differ only in their subject, and activation patching between them.

A swap is such a pair: one wording with the fact's subject, and the same wording with a peer's. A transplant
runs the peer's prompt with some neurons, at the subject's tokens, set to their activations in the fact's
prompt.
"""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.batches import Batch
from ffnmem.engine.reading import States, by_site, every_layer
from ffnmem.engine.variants import Change, Outcome, Read, Variant, change_units
from ffnmem.facts.fact import Fact
from ffnmem.localise.controls import Pool, script_of
from ffnmem.localise.knowing import copyable
from ffnmem.localise.peers import Peer
from ffnmem.model.alignment import matching
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import Passage, Prompt, encode_fact, first_prompt
from ffnmem.model.screening import Screen
from ffnmem.splitting import seed_for
from ffnmem.units import Pairs

# Prompts whose answer is the subject's own name, so that no knowledge about the subject is needed.
_NAMING = {
    "en": [
        "He wrote the word [X], and she too wrote the word",
        'I said "[X]", and you repeated "[Y]"',
        "Her password is [X]. Yes, her password is",
        "Copy this: [X]. Copy:",
        # bert-base-cased repeats a name of several tokens after these two, and hardly after the others.
        "It is called [X]. The name [Y] is old.",
        "Name: [X]. Name:",
    ],
    "zh": ["我说[X]，你也说", "她的密码是[X]。没错，她的密码是", "是[X]，对，就是"],
}
_MOST_WORDINGS = 9
# The share of the best wording's probability that another must have.
_WEAKEST = 0.05
_LEAD_INS = {
    "en": ["Here is a fact. ", "We looked it up. ", "Everyone knows this. ", "Let me remind you. "],
    "zh": ["众所周知，", "我们查过资料。", "大家都知道，", "请记住，"],
}
LEAD_IN_COUNT = max(map(len, _LEAD_INS.values()))


@dataclass(frozen=True, eq=False)
class Swap:
    """One wording in three forms.

    `source` has the fact's subject and the fact's answer. `base` has a peer's subject and is scored on the
    fact's answer. `own` has the peer's subject and the peer's answer.
    """

    source: Prompt
    base: Prompt
    own: Prompt
    masked: bool

    def margin(self, _prompt: Passage, log_probs: Float[Tensor, "answer vocabulary"]) -> Tensor:
        """log p(source's answer) − log p(peer's), over the tokens that one pass gives for both.

        Those are a masked model's masks, and for a causal model the first token in which the answers differ.
        """
        pairs = list(enumerate(zip(self.source.targets, self.own.targets, strict=False)))
        differing = [(row, ours, theirs) for row, (ours, theirs) in pairs if ours != theirs]
        gaps = (log_probs[row, ours] - log_probs[row, theirs] for row, ours, theirs in differing)
        return torch.stack(list(islice(gaps, None if self.masked else 1))).sum()


def led_in(model: Model, wording: Prompt, number: int) -> Prompt:
    """The wording after a lead-in: a short neutral phrase such as "Here is a fact." `number` picks which."""
    alone, lines = wording.alone, _LEAD_INS[script_of(wording.fact)]
    led = first_prompt(model, alone.with_lead_in(lines[number % len(lines)]))
    # It keeps its wording's number, which says that it is no new wording.
    return replace(
        led, fact=replace(led.fact, paraphrases=[led.fact.prompt] * wording.wording), wording=wording.wording
    )


def swap_wordings(pool: Pool, wordings: Sequence[Prompt]) -> list[list[Prompt]]:
    """The wordings to test, in groups that cross-validation must keep together. The seed decides their order.

    Wordings are left out if they contain the answer, or make it far less probable than the best wording does.
    If few remain, each is grouped with a copy that has a lead-in. If only one remains, its copies are
    separate groups, and stand in for paraphrases.

    A wording whose subject is at position 0 always gets a lead-in. A causal model uses that position as an
    attention sink, and its activations are huge and nearly the same for any token.
    """
    model, distinct = pool.model, list({prompt.ids: prompt for prompt in wordings}.values())
    usable = [p for p in distinct if p.subject and not copyable(p)] or distinct
    usable = sorted(usable, key=lambda p: seed_for(pool.seed, p.fact.id, p.wording))[: 2 * _MOST_WORDINGS]
    plain = [led_in(model, p, n) if 0 in p.subject else p for n, p in enumerate(usable)]
    probs = [outcome.prob for outcome in pool.outcomes(plain)]
    kept = [n for n, prob in enumerate(probs) if prob >= _WEAKEST * max(probs)][:_MOST_WORDINGS]
    more = {1: 3, 2: 1, 3: 1}.get(len(kept), 0)
    groups = [[plain[n], *(led_in(model, usable[n], n + 1 + turn) for turn in range(more))] for n in kept]
    return groups if len(groups) > 1 else [[prompt] for prompt in groups[0]]


def fact_swaps(model: Model, wordings: Sequence[Prompt], others: Sequence[Peer], count: int) -> list[Swap]:
    """Up to `count` pairs, which go through the wordings and the peers in turn."""
    wordings = [prompt for prompt in wordings if prompt.subject]
    # Each round of the peers starts at another wording, so that no pair comes twice.
    pairs = (
        (w, peer)
        for turn in range(len(wordings))
        for peer, w in zip(others, islice(cycle(wordings), turn, None), strict=False)
    )
    return list(islice(_swaps(model, pairs), count))


def name_swaps(model: Model, fact: Fact, others: Sequence[Peer], count: int, lines: slice) -> list[Swap]:
    """Like `fact_swaps`, but with prompts whose answer is the subject's own name. `lines` selects these."""
    subject, naming = str(fact.subject), _NAMING[script_of(fact)][lines]
    wordings = [p for line in naming for p in encode_fact(model, Fact(line, subject, subject=subject))]
    return fact_swaps(model, wordings, [replace(peer, answer=peer.subject) for peer in others], count)


def _swaps(model: Model, pairs: Iterable[tuple[Prompt, Peer]]) -> Iterable[Swap]:
    for source, peer in pairs:
        with suppress(ValueError):  # a longer subject may not fit
            own, base = (
                peer.asked(model, source),
                replace(peer, answer=source.fact.answer).asked(model, source),
            )
            if any(ours != theirs for ours, theirs in zip(source.targets, own.targets, strict=False)):
                yield Swap(source, base, own, model.masked)


class Bench:
    """The cached unchanged runs of some swaps, from which many transplants can be run cheaply.

    `clean` holds each prompt's outcome, and `states` its activations at the subject. `target` maps each swap
    to the peer's prompt into which activations are transplanted.
    """

    def __init__(
        self,
        model: Model,
        swaps: Sequence[Swap],
        *sites: Site,
        own: bool = False,
        screen: Screen | None = None,
    ) -> None:
        """With `own`, a transplant is scored on the peer's own answer, and not on the fact's.

        With a `screen`, `effects` may be computed in bfloat16, and is only accurate enough for ranking.
        """
        self.model, self.swaps, self.screen = model, swaps, screen
        self.target = {swap: swap.own if own else swap.base for swap in swaps}
        prompts = list(dict.fromkeys([*(swap.source for swap in swaps), *self.target.values()]))
        self.batch = Batch(model, prompts)
        self._donated: dict[tuple[Prompt, Prompt, Site], Tensor] = {}
        variants = [Variant(p, reads=every_layer(model, p.positions("subject"), *sites)) for p in prompts]
        self.clean: dict[Prompt, Outcome] = dict(
            zip(prompts, self.batch.run(variants, distribution=True, keep=True), strict=True)
        )
        self.states: dict[Prompt, States] = {
            p: by_site(model, sites, o.values) for p, o in self.clean.items()
        }

    def donated(self, target: Prompt, donor: Prompt, site: Site) -> Float[Tensor, "layer position unit"]:
        """The donor's activations, aligned with the target's subject."""
        if (key := (target, donor, site)) not in self._donated:
            rows = [donor.subject.index(position) for position in matching(target, donor, "subject")]
            self._donated[key] = torch.stack([self.states[donor][site][:, row] for row in rows], 1)
        return self._donated[key]

    def transplant(self, swap: Swap, units: Pairs) -> list[Change]:
        """Give these neurons, at the peer's subject, the activations that they have at the source's."""
        target = self.target[swap]
        return change_units(
            units, target.positions("subject"), shift=self.donated(target, swap.source, "neurons")
        )

    def blend(self, swap: Swap, share: float) -> list[Change]:
        """Move every neuron at the peer's subject this share of the way to the source's activation."""
        target = self.target[swap]
        shifts = enumerate(share * self.donated(target, swap.source, "neurons"))
        return [
            Change("neurons", layer, target.positions("subject"), None, 1 - share, own)
            for layer, own in shifts
        ]

    def effects(
        self, trials: Sequence[tuple[Swap, Sequence[Change]]], margin: bool
    ) -> list[tuple[Outcome, Float[Tensor, "layer neuron"]]]:
        """For each changed run, each neuron's (source − present activation) × the gradient there."""
        reads: dict[Swap, list[Read]] = {
            s: every_layer(self.model, self.target[s].positions("subject"), "neurons") for s, _ in trials
        }
        variants = [
            Variant(self.target[s], own, reads[s], objective=s.margin if margin else None)
            for s, own in trials
        ]
        with self.screen.ranking() if self.screen else nullcontext():
            outcomes = self.batch.run(variants, gradient=True)
        found = []
        for (swap, _), outcome in zip(trials, outcomes, strict=True):
            gap = self.donated(self.target[swap], swap.source, "neurons") - torch.stack(outcome.values)
            found.append((gap * torch.stack(outcome.gradients)).sum(1))
        return list(zip(outcomes, torch.stack(found).cpu(), strict=True))
