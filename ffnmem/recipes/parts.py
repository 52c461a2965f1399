"""The parts of a probe. Each runs one experiment on one wording, and says what came out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from ffnmem import plot
from ffnmem.attribution.ranking import attribute
from ffnmem.facts.corpus import Corpus
from ffnmem.facts.fact import Fact, Facts
from ffnmem.interventions.activations import Scale
from ffnmem.interventions.generation import generate
from ffnmem.localise.chance import against_chance
from ffnmem.localise.circuits import Circuit
from ffnmem.localise.sentences import about_circuit, about_peers
from ffnmem.localise.verdict import Verdict
from ffnmem.memories.logit_lens import logit_lens
from ffnmem.model.language_model import Model
from ffnmem.recipes.cards import Cards, head_cards, neuron_cards
from ffnmem.reports.circuit_view import circuit_view, shown_units
from ffnmem.tracing.causal_trace import trace

# The numbers of neurons that get a card, that are zeroed for the result quoted in the report's text, and
# whose scores are summed in the attribution map.
SHOWN, SWITCHED, MAPPED = 10, 20, 1000
RANDOM_SETS, NOISE_SAMPLES = 10, 2
# The numbers of neurons that are zeroed, one after another, in trying to correct a wrong answer.
MISTAKEN = (5, 20, 50)
# Tracing takes a pass for every token, layer and site, so a long prompt is traced by role.
MOST_TRACED_TOKENS = 16


@dataclass(frozen=True)
class Part:
    """A section of a report. Each figure is a function of `ffnmem.plot` and the names of its tables.

    `printed` is what the terminal shows of it.
    """

    title: str
    text: list[str]
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    figures: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    blocks: Mapping[str, str] = field(default_factory=dict)
    printed: Sequence[str] = ()


def verdict_part(verdict: Verdict) -> Part:
    names = ("answers", "labels", "shares", "curves", "peers", "carriers", "summary", "effects")
    tables = {name: table for name in names if len(table := getattr(verdict, name))}
    figure = (plot.storage, "shares", "curves") if "shares" in tables else (plot.verdict, "summary")
    text = [line for line in verdict.sentences[1:] if line not in about_peers(verdict.peers)]
    if (verdict.curves["share"] > 1).any():
        text.append(
            "A share in the figure passes 100% where the transplant makes the answer likelier than it is in "
            "its own prompt. Ranges in brackets are 95% intervals."
        )
    return Part(
        "Is the fact stored in the FFN weights?",
        text,
        tables | {"located": verdict.neurons},
        {"verdict": figure},
    )


def circuit_parts(
    model: Model,
    fact: Fact,
    verdict: Verdict,
    found: Circuit | None,
    corpus: Corpus | None,
    bank: Facts | None,
) -> list[Part]:
    """The circuit if there is one, and cards for the verdict's neurons. One call makes the cards for both."""
    carrying = len(verdict.carriers) > 0
    chosen = (verdict.carriers if carrying else verdict.neurons).drop(columns=["fact", "score"]).head(SHOWN)
    listed = [chosen.assign(role="subject" if carrying else "")]
    if found:
        drawn = shown_units(found.nodes, found.edges)["node"]
        for role, table in (("subject", found.subject_neurons), ("answer", found.answer_neurons)):
            nodes = found.nodes.loc[found.nodes["stage"] == f"{role}_neuron", "node"]
            listed.append(table.loc[nodes.isin(drawn).to_numpy(), list(chosen)].assign(role=role))
    every = neuron_cards(model, pd.concat(listed), fact, corpus=corpus, bank=bank)
    cards = _cards_part(
        replace(every, neurons=every.neurons.head(len(chosen))),
        carrying,
        printed=bool(found and found.carries),
    )
    return [_circuit_part(model, fact, found, every), cards] if found else [cards]


def _cards_part(cards: Cards, carrying: bool, *, printed: bool) -> Part:
    which = "carry the answer to other subjects" if carrying else "erase the answer"
    text = (
        "A label says what a neuron fires for in a bank of facts. It is shown only if it also holds on "
        "subjects or wordings that were not used to choose it. A subject is tied to the answers of its "
        "facts, as Lyon is to France. A neuron that is off for this subject helps by being silenced in "
        "others."
    )
    by_label: dict[str, list[str]] = {}
    for card in sorted(cards.cards(), key=lambda card: not card["follows"]):
        by_label.setdefault(card["label"], []).append(card["short"])
    lines = [f"{', '.join(names)}: {label}" for label, names in by_label.items()]
    return Part(
        f"The top {len(cards.neurons)} neurons that {which}",
        [text],
        {"cards": cards.neurons, "triggers": cards.triggers, "values": cards.values},
        blocks={"card_view": cards._repr_html_()},
        printed=lines * printed,
    )


def _circuit_part(model: Model, fact: Fact, found: Circuit, cards: Cards) -> Part:
    heads, lines = head_cards(model, found.heads, fact), about_circuit(found.tests, found.heads)
    tables = {name: getattr(found, name) for name in ("nodes", "edges", "subject_neurons", "answer_neurons")}
    key = (
        "These shares are from held-out prompts. To freeze a unit is to keep it at the value that it has "
        "without the transplant. Head 9.1 is head 1 of layer 9, and 7·24 is neuron 24 of layer 7. The "
        "figure draws only the strongest direct paths, with wider lines for larger effects."
    )
    return Part(
        "The circuit",
        [" ".join(lines), key],
        tables | {"circuit_tests": found.tests, "heads": found.heads.merge(heads.drop(columns="fact"))},
        {"circuit": (plot.circuit, "nodes", "edges")},
        {"circuit_view": circuit_view(found.nodes, found.edges, cards.cards(), heads)},
        lines,
    )


def mistake_part(model: Model, fact: Fact, said: str) -> Part:
    """The neurons that favour what the model says over the fact's answer, and its text without them."""
    neurons = attribute(model, replace(fact.with_answer(said), against=fact.answer), top_k=MISTAKEN[-1])
    texts = [generate(model, fact, Scale(neurons.head(k)), max_tokens=24).assign(k=k) for k in MISTAKEN]
    mended = [own for own in texts if fact.answer in own["after"][0]]
    row = (mended or texts[-1:])[0].iloc[0]
    text = [
        f"After zeroing the {row['k']} neurons that most favour “{said}” over “{fact.answer}”, the model "
        f"writes “{' '.join(row['after'].split()).rstrip('.。')}”.",
        "Other wordings and other facts were not checked."
        if mended
        else f"Zeroing {' or '.join(map(str, MISTAKEN[:-1]))} did not bring the answer either.",
    ]
    tables = {"mistaken_neurons": neurons, "mistake": pd.concat(texts, ignore_index=True)}
    return Part("Why the model says something else", text, tables, printed=text)


def neurons_part(model: Model, fact: Fact) -> Part:
    neurons = attribute(model, fact)
    places = attribute(model, fact, method="gradient", at="all", top_k=MAPPED, by_position=True)
    text = (
        "These support the answer most, whatever else they do. A score is the exact fall of the answer's "
        "log-probability, in nats, when that neuron alone is zeroed where the answer is predicted. The map "
        f"sums the {MAPPED:,} best estimates at any token."
    )
    return Part(
        "Neurons that support the answer",
        [text],
        {"neurons": neurons, "places": places},
        {"top_neurons": (plot.top_neurons, "neurons"), "attribution_map": (plot.attribution_map, "places")},
    )


def ablation_part(model: Model, fact: Fact, neurons: pd.DataFrame, seed: int) -> Part:
    table = against_chance(model, fact, neurons, samples=RANDOM_SETS, seed=seed)
    k, before = table["k"][table["k"] <= SWITCHED].max(), table["prob_before"].iloc[0]
    text = []
    for change, verb in (("zeroed", "Zeroing"), ("doubled", "Doubling")):
        rows = table[(table["k"] == k) & (table["change"] == change)]
        top, random = rows[rows["choice"] == "top"].iloc[0], rows[rows["choice"] == "random"]["prob_after"]
        text.append(
            f"{verb} the top {k} neurons takes the probability from {before:.3g} to {top['prob_after']:.3g} "
            f"({top['prob_after'] / before - 1:+z.0%}, rank {top['rank_after']}). {len(random)} random sets, "
            f"matched by layer and activation size, give {random.mean():.3g} on average "
            f"({random.mean() / before - 1:+z.0%}; from {random.min():.3g} to {random.max():.3g})."
        )
    return Part(
        "Zeroing and doubling those neurons",
        text,
        {"ablation": table},
        {"ablation_curve": (plot.ablation_curve, "ablation")},
    )


def trace_part(model: Model, fact: Fact, tokens: int, seed: int) -> Part:
    table = trace(model, fact, samples=NOISE_SAMPLES, by_role=tokens > MOST_TRACED_TOKENS, seed=seed)
    best = table.loc[table.groupby("site")["effect"].idxmax()].set_index("site")
    places = [
        f"Restoring {name} raises it most at {row['token']!r}, around layer {row['layer']} "
        f"({row['effect']:+.3g})."
        for name, row in (("the FFN", best.loc["ffn"]), ("attention", best.loc["attention"]))
    ]
    text = (
        f"With noise on the subject ({NOISE_SAMPLES} samples), the probability is "
        f"{table['prob_corrupted'].iloc[0]:.3g}. {' '.join(places)}"
    )
    return Part("Causal trace", [text], {"trace": table}, {"trace_map": (plot.trace_map, "trace")})


def lens_part(model: Model, fact: Fact, rivals: Sequence[str]) -> Part:
    """Early layers raise every likely word, so the largest gain is measured against the `rivals`."""
    text = ["The figure shows the answer's rank when each layer's output goes straight to the model's head."]
    if rivals:
        contests = logit_lens(model, [replace(fact, against=rival, id="") for rival in rivals])
        gains = contests.groupby(["layer", "site"])["gain"].mean()
        layer, site = gains.idxmax()
        text.append(
            f"Against {', '.join(rivals)}, the answer gains most from "
            f"{'the FFN' if site == 'ffn' else site} of layer {layer}: {gains.max():+z.1f} nats on "
            "average."
        )
    return Part(
        "Logit lens", text, {"lens": logit_lens(model, fact)}, {"logit_lens": (plot.logit_lens, "lens")}
    )
