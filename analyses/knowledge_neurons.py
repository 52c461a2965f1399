"""Dai et al.'s (2022) knowledge-neuron experiment on bert-base-cased, and EleutherAI's published neurons."""

import json
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from _common import Study, launch
from _wording import listed
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

import ffnmem
from ffnmem import Section, sample
from ffnmem.plot import BLACK, BLUE, GREY, RED, axes, relation_name, themed

FACTORS = {"zeroed": 0.0, "doubled": 2.0}
# The selection uses only the largest scores, which a loose integral already has right.
TOLERANCE = 0.05
FACTS_A_RELATION, RESAMPLES = 10, 2000
OURS, BASELINE = "integrated gradients", "activation"
PAPER = {
    (OURS, "zeroed"): -0.290,
    (OURS, "doubled"): 0.312,
    (BASELINE, "zeroed"): -0.015,
    (BASELINE, "doubled"): -0.013,
}
PAPER_COUNT = 4.13
LIMITS = (
    "As in the paper, facts that the model answers wrongly count too, and neurons are tested on the prompts "
    "that chose them. So this shows that the neurons move the answer. It doesn't show that they belong to "
    "this fact and not to every prompt with the same answer. The paper's figures are quoted second-hand."
)


def knowledge_neurons(
    study: Study, name: str, model: ffnmem.Model, facts: list, **options: Any
) -> pd.DataFrame:
    """The paper's choice, with no limit on a fact's number of neurons."""
    every = model.n_layers * model.n_neurons
    return study.run.table(name, ffnmem.locate, model, facts, method="knowledge_neurons", k=every, **options)


@ffnmem.splits()
def effects(model: ffnmem.Model, facts: list[ffnmem.Fact], chosen: pd.DataFrame) -> pd.DataFrame:
    """Each method's neurons, zeroed and doubled at the mask. A fact that has none stays as it is."""
    tables = []
    for fact, method, change in product(facts, chosen["method"].unique(), FACTORS):
        own = chosen.loc[(chosen["fact"] == fact.id) & (chosen["method"] == method), ["layer", "neuron"]]
        table = ffnmem.measure(model, fact, ffnmem.Scale(own, FACTORS[change], at="answer"))
        tables.append(table.assign(method=method, change=change))
    return pd.concat(tables, ignore_index=True)


def reproduce(study: Study, usable: list[ffnmem.Fact]) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The paper's facts, the neurons that each method chooses for them, and those neurons' effects."""
    model = study.model("google-bert/bert-base-cased")
    facts = sample(
        usable, study.pick(FACTS_A_RELATION * len({fact.relation for fact in usable}), quick=6), seed=0
    )
    facts.sort(key=lambda fact: fact.relation)
    found = {
        OURS: knowledge_neurons(study, "neurons", model, facts, tolerance=TOLERANCE),
        BASELINE: knowledge_neurons(study, "baseline", model, facts, attribution="activation"),
    }
    chosen = pd.concat(found, names=["method"]).reset_index("method").reset_index(drop=True)
    asked = pd.DataFrame({"fact": [f.id for f in facts], "relation": [f.relation for f in facts]})
    return asked, chosen, study.run.table("effects", effects, model, facts, chosen)


def replicate(study: Study, usable: list[ffnmem.Fact]) -> pd.DataFrame:
    """EleutherAI's neurons beside ours. Quick mode has none of theirs, and takes ours at their 20 points."""
    model = study.model("google-bert/bert-base-uncased")
    # They ask for more than 0.3 of the prompts, and adapt nothing.
    options = {"threshold": 0.3, "share": 0.301, "min_prompts": 1, "target": None}
    if study.quick:
        facts = usable[:2]
        stand_in = knowledge_neurons(study, "stand-in", model, facts, steps=20, **options)
        theirs = stand_in[["fact", "layer", "neuron"]]
    else:
        path = study.data("eleuther_neurons/bert-base-uncased_pararel_neurons_0.json")
        published = json.loads(path.read_bytes())
        facts = sample([fact for fact in usable if fact.id in published], 50, seed=0)
        theirs = pd.DataFrame(
            [(f.id, *pair) for f in facts for pair in published[f.id]], columns=["fact", "layer", "neuron"]
        )
    ours = knowledge_neurons(study, "uncased", model, facts, tolerance=TOLERANCE, **options)
    return theirs.merge(ours, how="outer", indicator="side")


def summarise(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The paper's measure, overall and by relation. Intervals resample the facts within each relation."""
    rng, overall, by_relation = np.random.default_rng(0), [], []
    for (method, change), rows in table.groupby(["method", "change"], sort=False):
        draws = []
        for relation, own in rows.groupby("relation"):
            before, after = own.groupby("fact")[["prob_before", "prob_after"]].sum().to_numpy().T
            picks = np.vstack(
                [np.arange(len(before)), rng.integers(len(before), size=(RESAMPLES, len(before)))]
            )
            draws.append(after[picks].sum(1) / before[picks].sum(1) - 1)
            by_relation.append(
                {"method": method, "change": change, "relation": relation, **_interval(draws[-1])}
            )
        right = {when: (rows[f"rank_{when}"] == 1).mean() for when in ("before", "after")}
        overall.append(
            {
                "method": method,
                "change": change,
                **_interval(np.mean(draws, 0)),
                "paper": PAPER[method, change],
            }
            | {"correct_before": right["before"], "correct_after": right["after"]}
        )
    return pd.DataFrame(overall), pd.DataFrame(by_relation)


def _interval(draws: np.ndarray) -> dict[str, float]:
    """The first draw is the sample itself."""
    low, high = np.quantile(draws[1:], [0.025, 0.975])
    return {"effect": draws[0], "low": low, "high": high}


def _points(ax: Axes, rows: pd.DataFrame, x: np.ndarray, **style: object) -> None:
    ax.vlines(x, rows["low"], rows["high"], color=style["color"], linewidth=1)
    ax.plot(x, rows["effect"], "o", markersize=4, **style)
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set_ylabel("Change of the answer's probability")


@themed
def draw_effects(overall: pd.DataFrame) -> Axes:
    ax, x = axes(None, size=(6.4, 3.2)), np.arange(len(overall))
    _points(ax, overall, x - 0.06, color=BLUE, label="Here (95% interval)")
    ax.plot(x + 0.06, overall["paper"], "D", color=BLACK, markersize=4, label="Dai et al.")
    ax.set_xticks(x, overall["method"] + ",\n" + overall["change"])
    ax.set(title="Changing the chosen neurons at the mask", xlim=(-0.5, len(x) - 0.5))
    ax.legend()
    return ax


@themed
def draw_relations(by_relation: pd.DataFrame) -> Axes:
    ax, ours = axes(None, size=(8.0, 4.6)), by_relation[by_relation["method"] == OURS]
    order = ours[ours["change"] == "zeroed"].sort_values("effect")["relation"]
    for change, color in zip(FACTORS, (BLUE, RED), strict=True):
        rows = ours[ours["change"] == change].set_index("relation").loc[order]
        _points(ax, rows, np.arange(len(order)), color=color, label=f"{change.capitalize()} (95% interval)")
    ax.set_xticks(range(len(order)), list(map(relation_name, order)), rotation=90)
    ax.set(title="Knowledge neurons' effect in each relation")
    ax.legend()
    return ax


@themed
def draw_layers(layers: pd.DataFrame) -> Axes:
    ax = axes(None, size=(6.0, 3.2))
    for method, offset, color in ((OURS, -0.2, BLUE), (BASELINE, 0.2, GREY)):
        ax.bar(layers["layer"] + offset, layers[method], 0.4, color=color, label=method.capitalize())
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.set(
        title="Where the chosen neurons lie",
        xlabel="Layer",
        ylabel="Share of the neurons",
        xticks=layers["layer"],
    )
    ax.legend()
    return ax


def describe(row: pd.Series) -> str:
    return (
        f"{row['effect']:+.1%} ({row['low']:+.1%} to {row['high']:+.1%}; the paper has {row['paper']:+.1%})"
    )


def main(study: Study) -> None:
    usable = [fact for fact in study.facts("pararel") if len(fact.prompts) >= 4]
    pairs = replicate(study, usable)
    asked, chosen, table = reproduce(study, usable)
    overall, by_relation = summarise(table.merge(asked))
    layers = pd.crosstab(chosen["layer"], chosen["method"], normalize="columns")
    layers = layers.reindex(range(layers.index.max() + 1), columns=[OURS, BASELINE], fill_value=0)
    layers = layers.rename_axis(columns=None).reset_index()
    both, missed, extra = pairs["side"].value_counts()[["both", "left_only", "right_only"]]
    theirs, ours = both + missed, both + extra
    agreement = {"facts": pairs["fact"].nunique(), "published": theirs, "found": ours, "both": both}
    wide = by_relation.pivot(index="relation", columns=["method", "change"], values="effect")
    wide.columns = wide.columns.map(", ".join)
    summaries = {
        "overall": overall,
        "relations": wide.rename(index=relation_name).reset_index(),
        "layers": layers,
        "agreement": pd.DataFrame([agreement]),
    }
    for name, summary in summaries.items():
        study.run.save(name, summary, summary=True)
    study.run.figure("effect", draw_effects(overall))
    study.run.figure("by-relation", draw_relations(by_relation))
    study.run.figure("by-layer", draw_layers(layers))

    cases = {(row["method"], row["change"]): row for _, row in overall.iterrows()}
    zeroed, doubled = cases[OURS, "zeroed"], cases[OURS, "doubled"]
    near = max(abs(row["effect"] - row["paper"]) for row in (zeroed, doubled)) <= 0.05
    found = chosen[chosen["method"] == OURS]
    late = layers.nlargest(3, OURS)
    lowered, raised = (wide[f"{OURS}, zeroed"] < 0).sum(), (wide[f"{OURS}, doubled"] > 0).sum()
    survives = zeroed["correct_after"] > zeroed["correct_before"] / 2
    findings = [
        'Dai et al. (2022) found a few "knowledge neurons" for each fact in BERT, which weaken the fact when '
        "they are zeroed and strengthen it when they are doubled. Does that reproduce, and do those neurons "
        f"hold the whole fact? We repeated their experiment on {len(asked)} facts in bert-base-cased.",
        f"It {'reproduces' if near else 'does not reproduce'} to within 5 percentage points. Zeroing a "
        f"fact's neurons changes its answer's probability by {describe(zeroed)}, and doubling them by "
        f"{describe(doubled)}. Brackets start with a 95% interval over facts.",
        f"The model answers {zeroed['correct_before']:.1%} of the prompts correctly, and "
        f"{zeroed['correct_after']:.1%} with the neurons zeroed."
        + " So most of its right answers don't need them."
        * bool(survives),
    ]
    baseline = (
        "Knowledge neurons are chosen by integrated gradients. As a baseline, the paper takes the neurons "
        "with the largest activations. Zeroing those changes the probability by "
        f"{describe(cases[BASELINE, 'zeroed'])}, and doubling them by {describe(cases[BASELINE, 'doubled'])}."
    )
    relations = (
        f"Zeroing lowers the probability in {lowered} of {len(wide)} relations, and doubling raises it in "
        f"{raised}."
    )
    where = (
        f"Layers {listed(map(str, sorted(late['layer'])))} hold {late[OURS].sum():.0%} of the knowledge "
        "neurons. The first layer is number 0."
    )
    published = (
        "EleutherAI published the knowledge neurons that their code finds in bert-base-uncased. On "
        f"{agreement['facts']} facts, we find {both} of their {theirs} ({both / theirs:.1%}), and {extra} "
        "that they don't list. We used their thresholds: a neuron needs 0.3 of a prompt's best score, in "
        "more than 0.3 of the prompts. Their integral has only 20 points, so a neuron near a threshold can "
        "fall on the other side here."
    )
    method = (
        f"The facts are from ParaRel (Elazar et al. 2021), drawn evenly from the {len(wide)} relations that "
        f"have four or more wordings, which makes {len(table) // len(overall):,} prompts. A fact has "
        f"{len(found) / len(asked):.2f} neurons on average, against the paper's {PAPER_COUNT}, and "
        f"{len(asked) - found['fact'].nunique()} facts have none.",
        "Neurons are changed at the mask. An effect is a relation's mean change of probability divided by "
        "its mean probability, averaged over the relations. In place of the paper's sum over 20 points, "
        f"the integral is adaptive, with tolerance={TOLERANCE}.",
    )
    sections = [
        Section("The effects beside the paper's", baseline, ["effect", "overall"]),
        Section("Does it hold in every relation?", relations, ["by-relation", "relations"]),
        Section("Where are the neurons?", where, ["by-layer", "layers"]),
        Section("Do we find the same neurons as others?", published, "agreement"),
        Section("Method", method),
        Section("Limits", LIMITS),
    ]
    study.run.report('Do "knowledge neurons" hold a fact?', findings, sections)


if __name__ == "__main__":
    launch(main)
