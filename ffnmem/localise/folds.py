"""Three-fold cross-validation over a fact's evidence: its wordings, its peers and its controls.

Each split has a choosing part, on which neurons are selected, and a held-out judging part, on which they are
evaluated.
"""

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
    """A fact's wordings and peers, with the (choosing, judging) parts of each split in `folds`.

    `unseen` names the test on held-out wordings. It is "paraphrase", or "new_context" if the fact has one
    usable wording, which is then tested after different lead-ins.
    """

    fact: Fact
    wordings: list[Prompt]
    peers: list[Peer]
    folds: list[tuple[Part, Part]]
    unseen: str


def gather(pool: Pool, prompts: Sequence[Prompt], *, controlled: bool = True) -> Evidence:
    """Collect a fact's evidence, and split it so that each wording, peer and control is held out in turn."""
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
