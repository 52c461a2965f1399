"""Neuron cards: what fires each neuron, what it writes, and what it does to a fact."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ffnmem.engine.batches import Batch
from ffnmem.engine.reading import ordinary_text, read_site
from ffnmem.engine.results import prompt_table
from ffnmem.engine.variants import Change, Variant
from ffnmem.facts.corpus import Corpus
from ffnmem.facts.fact import Fact
from ffnmem.memories.corpus_scan import Search
from ffnmem.memories.triggers import tally_corpus, trigger_table
from ffnmem.memories.values import project_values
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, encode
from ffnmem.model.scope import isolated
from ffnmem.reports.pages import template
from ffnmem.splitting import splits
from ffnmem.units import Neurons, as_neurons, unit_columns
from ffnmem.validation import check_count

MOST_CARDS = 200


@dataclass(frozen=True, repr=False, eq=False)
class Cards:
    """A card for each row of `neurons`. A notebook shows them, and `Run.html` puts them in a report.

    `triggers` and `values` are the tables of `find_triggers` and `project_values`.
    """

    neurons: pd.DataFrame
    triggers: pd.DataFrame
    values: pd.DataFrame

    def __repr__(self) -> str:
        lines = []
        for card in self._cards():
            best, tokens = card["best"], ", ".join(repr(row["token"]) for row in card["promoted"][:5])
            fired = "nothing in the corpus" if best["dead"] else f"{best['token']!r} in {best['context']!r}"
            lines.append(f"{card['name']}: fires on {fired}; promotes {tokens}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return template("cards.html").render(cards=self._cards())

    def _cards(self) -> list[dict[str, Any]]:
        names = [name for name in ("layer", "expert", "neuron") if name in self.neurons]
        triggers, values = self.triggers.groupby(names), self.values.groupby([*names, "direction"])
        cards: list[Any] = self.neurons.to_dict("records")
        for card in cards:
            key = tuple(card[name] for name in names)
            card["name"] = ", ".join(f"{name} {card[name]}" for name in names).capitalize()
            found = triggers.get_group(key).to_dict("records")
            # GELU nears 0 from below where a key matches worst, so only tokens that fire are shown.
            card["best"], card["triggers"] = (
                found[0],
                [t for t in found if card["sign"] * t["activation"] > 0],
            )
            for direction in ("promoted", "suppressed"):
                card[direction] = values.get_group((*key, direction)).to_dict("records")
            for trigger in card["triggers"]:
                trigger["parts"] = _parts(trigger, 1 / card["best"]["activation"])
        return cards


@splits(whole=True)
@isolated
def neuron_cards(
    model: Model, neurons: Neurons, fact: Fact | None = None, *, corpus: Corpus | None = None, top_k: int = 5
) -> Cards:
    """Cards with each neuron's `top_k` triggers in `corpus`, its value's tokens, and its effect on `fact`.

    The effect is that of zeroing or doubling the neuron alone, at every position of the fact's first usable
    prompt. `corpus` defaults to the package's own text, in that prompt's language if there is one.
    In a gated FFN, a neuron that is negative on the fact is shown by its most negative triggers.
    """
    check_count("top_k", top_k)
    if fact is not None and not isinstance(fact, Fact):
        raise ValueError(f"fact must be one Fact, not a {type(fact).__name__}.")
    units = as_neurons(model, neurons)
    pairs = units.pairs if fact is None else units.of(fact)
    if not 0 < len(pairs) <= MOST_CARDS:
        raise ValueError(f"Cards are for 1 to {MOST_CARDS} neurons, not {len(pairs):,}.")
    table = pd.DataFrame(unit_columns(model, "neuron", pairs)).assign(sign=1.0)
    if fact is not None:
        prompt = encode(model, fact)[0]
        corpus = ordinary_text(prompt) if corpus is None else corpus
        table = table.join(_effects(model, prompt, pairs))
        if model.network.gated:
            table["sign"] = np.where(table["activation"] < 0, -1.0, 1.0)
    search = Search(pairs, table["sign"].to_numpy(), top_k, threshold=0.0, shading=True)
    triggers = trigger_table(model, search, tally_corpus(model, search, corpus))
    return Cards(table, triggers, project_values(model, table, direction="both", facts=fact))


def _effects(model: Model, prompt: Prompt, pairs: np.ndarray) -> pd.DataFrame:
    batch, everywhere = Batch(model, [prompt]), prompt.positions("all")
    batch.keep_trunk()
    changes = [
        Change("neurons", i, everywhere, [n], scale) for i, n in pairs.tolist() for scale in (0.0, 2.0)
    ]
    before, *after = batch.run([Variant(prompt), *(Variant(prompt, [c]) for c in changes)], ranks=True)
    moments = {"before": [before] * len(pairs), "zeroed": after[::2], "doubled": after[1::2]}
    numbers = {
        f"{name}_{when}": [getattr(outcome, name) for outcome in outcomes]
        for name in ("prob", "rank")
        for when, outcomes in moments.items()
    }
    activation = read_site(batch, "answer")[0].mean(1).cpu().double().numpy()[tuple(pairs.T)]
    return prompt_table([prompt], len(pairs), answer=prompt.fact.answer, activation=activation, **numbers)


def _parts(trigger: dict[str, Any], scale: float) -> list[dict[str, Any]]:
    """A context's pieces, each with a shade from 0 to 1, and whether it holds the trigger."""
    ends = np.cumsum([len(piece) for piece in trigger["pieces"]])
    return [
        {
            "text": piece,
            "activation": activation,
            "shade": min(max(activation * scale, 0), 1),
            "trigger": end - len(piece) < trigger["end"] and end > trigger["start"],
        }
        for piece, activation, end in zip(trigger["pieces"], trigger["activations"], ends, strict=True)
    ]
