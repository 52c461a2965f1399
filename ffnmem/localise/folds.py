"""A fact's evidence, split several ways into a part that chooses neurons and a part that judges them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from ffnmem.facts.fact import Fact
from ffnmem.localise.controls import Controls, Pool
from ffnmem.localise.peers import FEWEST_PEERS, Peer, controls_for, peers
from ffnmem.localise.swaps import swap_wordings
from ffnmem.model.prompts import Prompt

SPLITS = 3
Item = TypeVar("Item")


@dataclass(frozen=True)
class Part:
    wordings: list[Prompt]
    peers: list[Peer]
    controls: Controls


@dataclass(frozen=True)
class Evidence:
    """`folds` holds each split's choosing and judging parts. `unseen` names the test on held-out wordings."""

    fact: Fact
    wordings: list[Prompt]
    peers: list[Peer]
    folds: list[tuple[Part, Part]]
    unseen: str


def gather(pool: Pool, prompts: Sequence[Prompt], *, controlled: bool = True) -> Evidence:
    """Each split holds out a third of the wordings, the peers and the control facts, so all of them judge."""
    groups = swap_wordings(pool, prompts)
    wordings = list(chain(*groups))
    others = found if len(found := peers(pool, wordings[0])) >= FEWEST_PEERS else []
    by_fact: dict[str, dict[str, list[Prompt]]] = {}
    for kind, own in controls_for(pool, wordings, others).items() if controlled else ():
        for prompt in own:
            by_fact.setdefault(kind, {}).setdefault(prompt.fact.id, []).append(prompt)

    def part(split: int, held: bool) -> Part:
        controls = {k: _in_turn(_fold(list(own.values()), split, held)) for k, own in by_fact.items()}
        own = list(chain(*_fold(groups, split, held)))
        return Part(own, _fold(others, split, held), {kind: c for kind, c in controls.items() if c})

    lone = len({prompt.wording for prompt in wordings}) == 1
    folds = [(part(split, False), part(split, True)) for split in range(SPLITS)]
    return Evidence(prompts[0].fact, wordings, others, folds, "new_context" if lone else "paraphrase")


def _fold(items: Sequence[Item], split: int, held: bool) -> list[Item]:
    """With fewer items than splits, each is held out in several."""
    count = min(len(items), SPLITS)
    return [item for number, item in enumerate(items) if (number % count == split % count) == held]


def _in_turn(by_fact: Sequence[Sequence[Prompt]]) -> list[Prompt]:
    """Each fact's first wording, then each one's second, and so on."""
    return [
        own[turn] for turn in range(max(map(len, by_fact), default=0)) for own in by_fact if turn < len(own)
    ]
