"""On multilingual BERT, do the neurons found for a fact in one language hold it in the other?"""

from dataclasses import replace

import pandas as pd
from _common import Study, launch
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

import ffnmem
from ffnmem import Fact, Model, Section
from ffnmem.plot import axes, themed
from ffnmem.splitting import seed_for

LANGUAGES = {"en": "English", "zh": "Chinese"}
MOST_FACTS = 30
LABELS = {
    "translation": "the same fact",
    "same_relation": "facts with the same relation",
    "same_answer": "facts with the same answer",
    "same_subject": "facts about the same subject",
    "unrelated": "unrelated facts",
}
MOST_CONTROLS = {"same_relation": 8, "same_answer": 6, "same_subject": 3, "unrelated": 3}


def name_of(fact: Fact) -> str:
    return fact.id.rpartition("/")[0]


def kinship(fact: Fact, other: Fact) -> str | None:
    """The kind of control that `other` is for the fact. A restatement of the fact is none."""
    shared = {
        part for part in ("subject", "relation", "answer") if getattr(fact, part) == getattr(other, part)
    }
    if (other.subject, other.answer) == (fact.answer, fact.subject) or {*fact.prompts} & {*other.prompts}:
        return None
    if "subject" in shared:
        return "same_subject" if len(shared) == 1 else None
    return "same_answer" if "answer" in shared else "same_relation" if shared else "unrelated"


def controls_of(model: Model, fact: Fact, others: list[Fact]) -> dict[str, list[Fact]]:
    """Facts of each kind in one random wording. Twice as many are drawn, and the correct ones go first."""
    others, found = sorted(others, key=lambda other: seed_for(0, other.id)), {}
    for kind, most in MOST_CONTROLS.items():
        drawn = []
        for other in [other for other in others if kinship(fact, other) == kind][: 2 * most]:
            wordings = (other.prompt, *other.paraphrases)
            wording = wordings[seed_for(0, other.id, "wording") % len(wordings)]
            drawn.append(replace(other, prompt=wording, paraphrases=()))
        if drawn:
            wrong = ~ffnmem.score(model, drawn)["correct"].to_numpy()
            found[kind] = [drawn[n] for n in wrong.argsort(kind="stable")[:most]]
    return found


@ffnmem.splits(fewest=8)
def transfer(model: Model, facts: list[Fact], *, controls: list[Fact], others: list[Fact]) -> pd.DataFrame:
    """Zero each fact's neurons in its translation among `others`, and in that one's controls."""
    neurons, translations = ffnmem.locate(model, facts, controls=controls), {name_of(f): f for f in others}
    tables = []
    for fact in facts:
        own, translation = (
            neurons.loc[neurons["fact"] == fact.id, ["layer", "neuron"]],
            translations[name_of(fact)],
        )
        for test, tested in {"translation": [translation], **controls_of(model, translation, others)}.items():
            tables.append(ffnmem.ablate(model, tested, own).assign(fact=fact.id, test=test))
    return pd.concat(tables, ignore_index=True)


def main(study: Study) -> None:
    model, run = study.model("google-bert/bert-base-multilingual-cased"), study.run
    facts = {language: study.facts(language=language) for language in LANGUAGES}
    known, correct = {}, {}
    for language, own in facts.items():
        table = run.table(f"known_{language}", ffnmem.knows, model, own).assign(name=list(map(name_of, own)))
        known[language] = set(table.loc[(table["known"] | study.quick) & ~table["copyable"], "name"])
        correct[language] = set(table.loc[table["correct"], "name"])
    both = sorted(known["en"] & known["zh"])
    tested = both[:: max(1, len(both) // MOST_FACTS)][: study.pick(MOST_FACTS, quick=2)]
    findings = [
        f"Of {len(facts['en'])} model-written facts, the model knows {len(known['en'])} in English, "
        f"{len(known['zh'])} in Chinese and {len(both)} in both, copyable ones aside. Its top answer is "
        f"right in both for {len(correct['en'] & correct['zh'])}. {len(tested)} of those known in both are "
        "tested."
    ]
    summaries = []
    for source, target in (("en", "zh"), ("zh", "en")):
        chosen = [fact for fact in facts[source] if name_of(fact) in tested]
        effects = run.table(
            f"from_{source}", transfer, model, chosen, controls=facts[source], others=facts[target]
        )
        sums = effects.groupby(["fact", "test"], sort=False)[["prob_before", "prob_after"]].sum()
        changes = (sums["prob_after"] / sums["prob_before"] - 1).reset_index(name="change")
        wide = changes.pivot(index="fact", columns="test", values="change")
        neighbours = wide.reindex(columns=["same_relation", "same_answer"]).mean(axis=1)
        gap = ffnmem.summarise((wide["translation"] - neighbours).reset_index(name="gap"), "gap", []).iloc[0]
        direction = f"{LANGUAGES[source]} neurons, {LANGUAGES[target]} prompts"
        summaries.append(
            ffnmem.summarise(changes.assign(direction=direction), "change", ["direction", "test"])
        )
        means = ", ".join(f"{LABELS[row.test]} {row.mean:+.0%}" for row in summaries[-1].itertuples())
        findings.append(
            f"{direction}: {means}. The fact moves {100 * gap['mean']:+.0f} points ({100 * gap['low']:+.0f} "
            f"to {100 * gap['high']:+.0f}) against its relation and answer controls, so the neurons "
            f"{'hold a part' if gap['high'] < 0 else 'are not shown to hold any'} of it in the other "
            "language."
        )
    run.figure("transfer", bars, run.save("changes", pd.concat(summaries, ignore_index=True), summary=True))
    method = (
        "locate chooses up to 50 neurons from one language's wordings and controls alone. They are zeroed "
        "at all positions in the other language. Figures are means over facts of the change in summed "
        "probability, with 95% bootstrap intervals."
    )
    run.report("One fact in two languages", findings, [Section("Transfer", method, ["transfer", "changes"])])


@themed
def bars(table: pd.DataFrame) -> Axes:
    ax = axes(None, size=(6.6, 3.6))
    for n, (direction, rows) in enumerate(table.groupby("direction", sort=False)):
        y = rows["test"].map(list(LABELS).index) + 0.36 * (n - 0.5)
        ax.barh(y, rows["mean"], 0.34, label=direction)
        ax.hlines(y, rows["low"], rows["high"], color="black", linewidth=0.8)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_yticks(range(len(LABELS)), [label.capitalize() for label in LABELS.values()])
    ax.invert_yaxis()
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.set(xlabel="Change of probability", title="Zeroing neurons that were found in the other language")
    ax.figure.legend(loc="outside lower center", ncols=2)
    return ax


if __name__ == "__main__":
    launch(main)
