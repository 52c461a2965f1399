"""How much of an answer the FFNs carry at the subject, beside attention. This needs no search."""

import logging
from collections.abc import Sequence
from itertools import chain

import numpy as np
import pandas as pd

from ffnmem.engine.schedule import keeping_openings
from ffnmem.engine.variants import Change, Variant
from ffnmem.facts.fact import Facts, as_facts
from ffnmem.localise.controls import pool_of, settle_controls
from ffnmem.localise.peers import FEWEST_PEERS, Peer, peers
from ffnmem.localise.swaps import Bench, Swap, fact_swaps, name_swaps, swap_wordings
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import Prompt, encode_fact, first_prompt
from ffnmem.model.scope import isolated
from ffnmem.splitting import splits
from ffnmem.statistics import interval, ratio

# Each part's site, and the first layer that is swapped.
PARTS: dict[str, tuple[Site, int]] = {
    "ffn": ("ffn", 0),
    "later_ffn": ("ffn", 1),
    "attention": ("attention", 0),
}
COLUMNS = ["fact", "readout", "part", "share", "low", "high"]
_PAIRS, _NAME_PAIRS = 6, 3
# If the two subjects' margins differ by fewer nats than this, there is nothing to take a share of.
_LEAST_DIFFERENCE = 1.0


@splits(prepare=settle_controls)
@isolated
def ffn_share(model: Model, facts: Facts, *, controls: Facts | None = None, seed: int = 0) -> pd.DataFrame:
    """The share of each fact that moves when one `part`'s outputs at the subject are swapped with a peer's.

    A peer is another subject of the same kind, and the margin is log p(the fact's answer) − log p(the peer's
    answer). `share` is the change in the margin that the swap causes, divided by the change that replacing
    the whole subject causes. The swap is made in both directions, and the two changes are averaged. `low` and
    `high` give the 95% interval over pairs of prompts.

    The part `later_ffn` leaves out the first FFN, which in many models is little more than an embedding. Rows
    whose `readout` is "name" use prompts that only ask the model to repeat the subject's name. They show how
    much of a share reflects the subject's identity and not knowledge about the subject.

    A share is NaN if the fact has too few peers, or if replacing the subject barely changes the margin.
    """
    facts = list(dict.fromkeys(as_facts(facts)))
    pool, tables = pool_of(model, facts, controls, seed), []
    for fact in facts:
        first_prompt(model, fact).positions("subject")  # refuses a fact that has none
        wordings = list(chain(*swap_wordings(pool, encode_fact(model, fact.with_answer(fact.answer)))))
        with keeping_openings(model, wordings):
            tables.append(shares(model, wordings, peers(pool, wordings[0])).assign(fact=str(fact.id)))
    table = pd.concat(tables, ignore_index=True)[COLUMNS]
    if lacking := table.query("readout == 'answer' and share != share")["fact"].unique().tolist():
        logging.getLogger("ffnmem").warning(
            "%d facts have no share, such as %r: no like subjects were found, or the model answers "
            "alike for them.",
            *(len(lacking), lacking[0]),
        )
    return table


def shares(model: Model, wordings: Sequence[Prompt], others: Sequence[Peer]) -> pd.DataFrame:
    readouts: dict[str, list[Swap]] = {"answer": [], "name": []}
    if len(others) >= FEWEST_PEERS:
        readouts["answer"] = fact_swaps(model, wordings, others, _PAIRS)
        readouts["name"] = name_swaps(model, wordings[0].fact, others, _NAME_PAIRS, slice(1))
    rows = [(readout, *row) for readout, swaps in readouts.items() for row in _measured(model, swaps)]
    return pd.DataFrame(rows, columns=COLUMNS[1:])


def _measured(model: Model, swaps: Sequence[Swap]) -> list[tuple[str, float, float, float]]:
    nothing = [(part, np.nan, np.nan, np.nan) for part in PARTS]
    if not swaps:
        return nothing
    bench, variants = Bench(model, swaps, "ffn", "attention"), []
    for swap in swaps:
        for target, donor in ((swap.base, swap.source), (swap.source, swap.base)):
            for site, first in PARTS.values():
                shifts, at = bench.donated(target, donor, site), target.positions("subject")
                changes = [
                    Change(site, layer, at, None, 0.0, shifts[layer])
                    for layer in range(first, model.n_layers)
                ]
                variants.append(Variant(target, changes, objective=swap.margin))
    clean = [[float(s.margin(p, bench.clean[p].log_probs)) for p in (s.base, s.source)] for s in swaps]  # type: ignore[arg-type]
    swapped = np.reshape([outcome.objective for outcome in bench.batch.run(variants)], (len(swaps), 2, -1))
    into_base, into_source = (swapped - np.array(clean)[..., None]).swapaxes(0, 1)
    difference, moved = np.diff(clean).ravel(), (into_base - into_source) / 2
    if not difference.mean() >= _LEAST_DIFFERENCE:
        return nothing
    return [
        (part, *interval(np.c_[own, difference], ratio)) for part, own in zip(PARTS, moved.T, strict=True)
    ]
