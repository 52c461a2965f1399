"""Do a fact's neurons erase it and spare its neighbours? Four selectors on three models."""

from collections import Counter
from itertools import chain, zip_longest

import matplotlib.pyplot as plt
import pandas as pd
from _common import Study, launch
from _curves import HEADLINE, curves
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import ffnmem
from ffnmem import Fact, Model, Section
from ffnmem.localise.sentences import NAMES
from ffnmem.localise.verdict import pooled
from ffnmem.plot.theme import BLUE, GREEN, GREY, ORANGE, RED, themed
from ffnmem.splitting import seed_for

MODELS = {
    "bert-base-cased": ("google-bert/bert-base-cased", None, 60),
    "gpt2-medium": ("openai-community/gpt2-medium", "en", 50),
    "bert-base-chinese": ("google-bert/bert-base-chinese", "zh", None),
}
LOOKS = {
    "specific": ("ffnmem's selector", RED),
    "knowledge_neurons": ("The paper's scores", BLUE),
    "gradient": ("Gradient × activation", ORANGE),
    "random": ("Random", GREY),
}
METHOD = [
    "As in verify, up to four wordings and up to 20 controls choose a fact's neurons, which are then "
    "zeroed at all positions. Every figure is for the other wordings and other controls. A fact's change "
    "is that of its prompts' summed probability; figures are means over facts, with 95% bootstrap "
    "intervals. abs_change adds up the sizes of the prompts' changes, so that rises and falls don't cancel.",
    "The curves use two wordings and three controls of each kind, and the tables use all. A selector's "
    "sets are nested, and ours may stop early. The paper's neurons are ranked by their integrated "
    "gradients at the answer, since its thresholds would leave only about four.",
    "The selector's constants were tuned on 16 ParaRel facts with bert-base-cased, drawn from a quarter of "
    "the facts that is never tested here. Nothing was tuned on the other two models. ParaRel is by Elazar "
    "et al. (2021); the bundled facts are model-written.",
]


def inputs(study: Study, name: str, model: Model) -> tuple[list[Fact], list[Fact], str]:
    """The facts to erase, their controls, and a sentence on how they were chosen."""
    _, language, count = MODELS[name]
    everything = study.facts("bundled" if language else "pararel", language=language)
    asked = everything if language else study.facts("pararel", limit=3400)
    table = study.run.table(f"{name}_known", ffnmem.knows, model, asked)
    usable = table[(table["known"] | study.quick) & ~table["copyable"]]
    known = [fact for fact in asked if fact.id in set(usable["fact"])]
    told = (
        f"{name} knows {len(known)} of {len(asked):,} {'bundled' if language else 'ParaRel'} facts, "
        "copyable ones aside."
    )
    facts = known
    if not language and not study.quick:
        answers = Counter(fact.answer for fact in known)
        facts = [
            f
            for f in known
            if len(f.prompts) >= 4 and answers[f.answer] > 4 and seed_for(0, "tuning", f.id) % 4
        ]
        told += " Those used have four wordings or more, and four known facts or more with the same answer."
    relations = {f.relation: [] for f in facts}
    for fact in sorted(facts, key=lambda fact: seed_for(0, "sample", fact.id)):
        relations[fact.relation].append(fact)
    facts = [f for f in chain(*zip_longest(*relations.values())) if f][: study.pick(count, quick=2)]
    subjects = {fact.subject for fact in facts}
    controls = known if language else [*known, *(f for f in everything if f.subject in subjects)]
    return sorted(facts, key=lambda f: f.relation), controls, f"{told} {len(facts)} are tested."


def main(study: Study) -> None:
    findings, sections = [], []
    for name, (source, _, _) in MODELS.items():
        model, run = study.model(source), study.run
        facts, controls, told = inputs(study, name, model)
        result = run.table(name, curves, model, facts, controls=controls)
        by_fact = pooled(result["effects"], ["fact", "choice", "sample", "test"]).rename(
            columns={"sample": "k"}
        )
        own = by_fact[by_fact["choice"] == "headline"]
        headline = ffnmem.summarise(own, "change", ["test"])
        headline["abs_change"] = ffnmem.summarise(own, "abs_change", ["test"])["mean"]
        lines = ffnmem.summarise(by_fact.drop(own.index), "change", ["choice", "k", "test"])
        places = result["places"].groupby(["selector", "role", "layer"])["share"].sum() / len(facts)
        run.save(f"{name}_at_{HEADLINE}", headline, summary=True)
        run.figure(f"{name}_curves", trade_off, run.save(f"{name}_lines", lines), name)
        run.figure(f"{name}_places", where, places, name)

        findings.append(
            f"{name}, at most {HEADLINE} neurons ({own['k'].mean():.0f} on average): {said(headline)}."
        )
        paper = lines[(lines["choice"] == "knowledge_neurons") & (lines["k"] == HEADLINE)]
        shares = places.groupby(["selector", "role"]).sum()
        text = [
            told,
            f"The paper's top {HEADLINE} instead: {said(paper)}.",
            f"{shares.get(('specific', 'subject'), 0):.0%} of our neurons' estimated effect lies at the "
            f"subject's tokens, and {shares.get(('knowledge_neurons', 'subject'), 0):.0%} of the paper's.",
        ]
        sections.append(Section(name, text, [f"{name}_curves", f"{name}_at_{HEADLINE}", f"{name}_places"]))
    study.run.report("Neurons of one fact", findings, [*sections, Section("Method", METHOD)])


def said(table: pd.DataFrame) -> str:
    rows = table.set_index("test")
    return ", ".join(
        f"{NAMES[test]} {rows['mean'][test]:+.0%} ({rows['low'][test]:+.0%} to {rows['high'][test]:+.0%})"
        for test in ("paraphrase", "same_relation", "same_answer", "same_subject")
        if test in rows.index
    )


@themed
def trade_off(lines: pd.DataFrame, model: str) -> Figure:
    figure, panels = plt.subplots(1, 2, figsize=(8.6, 3.8), sharey=True)
    for ax, test in zip(panels, ("same_relation", "same_answer"), strict=True):
        for choice, (label, colour) in LOOKS.items():
            rows = lines[lines["choice"] == choice]
            y, x = (
                rows[rows["test"] == own].set_index("k")[["mean", "low", "high"]]
                for own in ("paraphrase", test)
            )
            x, y = -x.reindex(y.index), -y
            ax.plot(x["mean"], y["mean"], color=colour, marker="o", markersize=4, label=label)
            ax.hlines(y["mean"], x["low"], x["high"], color=colour, alpha=0.4)
            ax.vlines(x["mean"], y["low"], y["high"], color=colour, alpha=0.4)
            for k in y.index[:: 1 if choice == "specific" else 2] if choice != "random" else ():
                place = x["mean"][k], y["mean"][k]
                ax.annotate(k, place, xytext=(4, -9), textcoords="offset points", color=colour, fontsize=7)
        ax.axline((0, 0), slope=1, color=GREY, linestyle=":", linewidth=0.8)
        ax.set(xlabel=f"Probability lost by {NAMES[test]}", xlim=(-0.25, 1.02), ylim=(-0.08, 1.02))
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
    panels[0].set_ylabel("Probability lost by unseen wordings")
    panels[1].legend(loc="lower right")
    figure.suptitle(f"Fact removed against neighbours harmed, by number of neurons: {model}")
    return figure


@themed
def where(places: pd.Series, model: str) -> Figure:
    figure, panels = plt.subplots(1, 2, figsize=(8.6, 3), sharey=True)
    layers = range(places.index.get_level_values("layer").max() + 1)
    for ax, name in zip(panels, ("specific", "knowledge_neurons"), strict=True):
        shares = places[name].unstack("role").reindex(index=layers, columns=["subject", "other", "answer"])
        shares.fillna(0).plot.bar(
            ax=ax, stacked=True, color=[GREEN, GREY, ORANGE], width=0.8, rot=0, legend=False
        )
        ax.set(title=LOOKS[name][0], xlabel="Layer", ylabel="Share of the estimated effect")
        ax.set_xticks(layers[::2])
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panels[1].legend(title="Tokens", loc="upper center")
    figure.suptitle(f"Where the {HEADLINE} neurons act: {model}")
    return figure


if __name__ == "__main__":
    launch(main)
