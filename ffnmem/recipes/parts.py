"""The parts of a probe. Each runs one experiment on one wording, and says what came out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ffnmem import plot
from ffnmem.attribution.ranking import attribute
from ffnmem.facts.corpus import Corpus
from ffnmem.facts.fact import Fact
from ffnmem.localise.chance import against_chance
from ffnmem.localise.verdict import Verdict
from ffnmem.memories.logit_lens import logit_lens
from ffnmem.model.language_model import Model
from ffnmem.recipes.cards import Cards, neuron_cards
from ffnmem.tracing.causal_trace import trace

SHOWN, SWITCHED, MAPPED, RANDOM_SETS, NOISE_SAMPLES = 10, 20, 1000, 10, 2
# Tracing takes a pass for every token, layer and site, so a long prompt is traced by role.
MOST_TRACED_TOKENS = 16


@dataclass(frozen=True)
class Part:
    """A section of a report. Each figure is a function of `ffnmem.plot` and the name of its table."""

    title: str
    text: list[str]
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    figures: Mapping[str, tuple[Callable[..., Any], str]] = field(default_factory=dict)
    listing: pd.DataFrame | None = None
    cards: Cards | None = None


def verdict_part(verdict: Verdict) -> Part:
    tables = {"located": verdict.neurons, "effects": verdict.effects, "summary": verdict.summary}
    figures = {"verdict": (plot.verdict, "summary")}
    return Part(
        "Is the fact stored in its neurons?",
        verdict.sentences[1:],
        tables | {"labels": verdict.labels},
        figures,
    )


def neurons_part(model: Model, fact: Fact) -> Part:
    neurons = attribute(model, fact)
    places = attribute(model, fact, method="gradient", at="all", top_k=MAPPED, by_position=True)
    text = (
        "These support the answer most, whatever else they do. A score is the exact fall of the answer's "
        "log-probability, in nats, when that neuron alone is zeroed where the answer is predicted. The map "
        f"sums the {MAPPED:,} best estimates at any token."
    )
    return Part(
        "Top neurons",
        [text],
        {"neurons": neurons, "places": places},
        {"top_neurons": (plot.top_neurons, "neurons"), "attribution_map": (plot.attribution_map, "places")},
        neurons.filter(["layer", "expert", "neuron", "activation", "score"]).head(SHOWN),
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
        "Switching them off", text, {"ablation": table}, {"ablation_curve": (plot.ablation_curve, "ablation")}
    )


def trace_part(model: Model, fact: Fact, tokens: int, seed: int) -> Part:
    table = trace(model, fact, samples=NOISE_SAMPLES, by_role=tokens > MOST_TRACED_TOKENS, seed=seed)
    best = table.loc[table.groupby("site")["effect"].idxmax()].set_index("site")
    places = [
        f"{name} gives back most at {row['token']!r} around layer {row['layer']} ({row['effect']:+.3g})"
        for name, row in (("the FFN", best.loc["ffn"]), ("attention", best.loc["attention"]))
    ]
    text = (
        f"With noise on the subject ({NOISE_SAMPLES} samples), the probability is "
        f"{table['prob_corrupted'].iloc[0]:.3g}. Restored to its clean state, {', and '.join(places)}."
    )
    return Part("Causal trace", [text], {"trace": table}, {"trace_map": (plot.trace_map, "trace")})


def memories_part(model: Model, fact: Fact, neurons: pd.DataFrame, corpus: Corpus | None) -> Part:
    lens = logit_lens(model, fact)
    step = lens.loc[lens["gain"].idxmax()]
    site = "FFN" if step["site"] == "ffn" else "attention"
    text = (
        f"Read through the model's head, the answer gains most from the {site} of layer {step['layer']} "
        f"({step['gain']:+z.1f} nats). Each card shows what fires a top neuron, and what its value promotes."
    )
    cards = neuron_cards(model, neurons.head(SHOWN), fact, corpus=corpus)
    tables = {"lens": lens, "triggers": cards.triggers, "values": cards.values}
    return Part("Keys and values", [text], tables, {"logit_lens": (plot.logit_lens, "lens")}, cards=cards)
