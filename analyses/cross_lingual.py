"""On multilingual BERT, do the neurons found for a fact in one language hold it in the other?"""

import pandas as pd
from _common import Study, launch
from ffnmem.engine.neurons import pairs_by_fact
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

import ffnmem
from ffnmem import Fact, Model, Section
from ffnmem.localise.controls import Pool
from ffnmem.localise.gates import zeroing
from ffnmem.localise.sentences import NAMES
from ffnmem.localise.verdict import pooled
from ffnmem.localise.verifying import Trial, measure
from ffnmem.model.prompts import encode
from ffnmem.plot.theme import axes, themed

LANGUAGES = {"en": "English", "zh": "Chinese"}
MOST_FACTS = 30
LABELS = {
    "translation": "the same fact",
    **{t: NAMES[t] for t in ("same_relation", "same_answer", "same_subject", "unrelated")},
}


def name_of(fact: Fact) -> str:
    return fact.id.rpartition("/")[0]


@ffnmem.splits(fewest=8)
def transfer(model: Model, facts: list[Fact], *, controls: list[Fact], others: list[Fact]) -> pd.DataFrame:
    """Zero each fact's neurons in its translation among `others`, and in that one's controls."""
    neurons = pairs_by_fact(model, facts, ffnmem.locate(model, facts, controls=controls))
    pool, translations = Pool(model, others, seed=0), {name_of(other): other for other in others}
    trials = {}
    for fact in facts:
        wordings = encode(model, translations[name_of(fact)])
        tests = {"translation": wordings, **pool.controls(wordings[0].fact, wordings)}
        trials[fact] = [
            Trial("located", test, zeroing(p, neurons[fact.id])) for test in tests for p in tests[test]
        ]
    return measure(model, trials)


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
        changes = pooled(effects, ["fact", "test"]).query("test in @LABELS")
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
