"""When a model is taught new facts, do they go into its FFNs or its attention? A test by grafting."""

from dataclasses import replace

import numpy as np
import pandas as pd
from _common import Study, launch
from _teaching import RATE, TAUGHT_WORDINGS, invent, teach
from _wording import spread
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from scipy import stats

import ffnmem
from ffnmem import Fact, Model, Section
from ffnmem.plot import BLUE, GREEN, GREY, PALETTE, axes, themed

RUNS, CONTROL_RUNS, PEOPLE, EPOCHS = 4, 2, 25, 40
MEASURES = ["correct", "new wording", "margin"]
ORIGINAL, TAUGHT = "Original model", "Taught model"
# The parts that are copied from the taught model into the original, and the name of the result.
GRAFTS = {
    ("ffn",): "FFN copied",
    ("attention",): "Attention copied",
    ("keys",): "FFN keys copied",
    ("values",): "FFN values copied",
    ("keys", "attention"): "All but the values copied",
    ("values", "attention"): "All but the keys copied",
}
FFN, ATTENTION, KEYS, VALUES, NO_VALUES, NO_KEYS = GRAFTS.values()
CONTROLS = {"ffn": "Only the FFN trained", "attention": "Only attention trained"}

METHOD = (
    f"The {4 * PEOPLE} facts are the birthplaces and jobs of made-up people, half in English and half in "
    f"Chinese. Each has one of ten answers. distilgpt2 sees {TAUGHT_WORDINGS} wordings of each fact over "
    f"{EPOCHS} epochs (Adam, peak learning rate {RATE}, loss on the answer alone). Only the FFNs and "
    "attention are trained. So copying the FFN into the original is the same as reverting attention in the "
    "taught model.",
    "The FFN's keys are its first matrix, and its values the second. The keys, the values and attention have "
    "about the same number of parameters. An answer is correct if each of its tokens is the top prediction, "
    "and guessing among the ten would get 10%. The new wording is a fourth one, which was never taught.",
    "The margin is the answer's log-probability after its own subject, minus that after a subject with "
    "another answer, in nats. It is zero for weights that have learnt only what the answers look like.",
    f"The whole experiment is run {RUNS} times, each with other facts and another order of training. "
    "Brackets hold 95% t intervals over those runs, cut off at 0% and 100%. The table's last two rows rest "
    f"on {CONTROL_RUNS} runs.",
)
LIMITS = (
    "These facts were fine-tuned into one small model, and pretraining may store facts elsewhere. Another "
    "optimiser may share the change out differently, since Adam moves every weight about equally. The parts "
    "were trained together, so a part that fails alone may hold knowledge that only the other parts can read."
)


@ffnmem.splits()
def recall(model: Model, facts: list[Fact], strangers: dict[str, str]) -> pd.DataFrame:
    """One row a fact. `strangers` gives each a subject that has another answer."""
    taught = [replace(fact, paraphrases=()) for fact in facts]
    new = [replace(fact, prompt=fact.paraphrases[-1], paraphrases=()) for fact in facts]
    wrong = [fact.with_subject(strangers[fact.id]) for fact in taught]
    own, reworded, other = (ffnmem.score(model, some) for some in (taught, new, wrong))
    columns = {"new wording": reworded["correct"], "margin": own["logprob"] - other["logprob"]}
    return own[["fact", "correct"]].assign(language=[fact.language for fact in facts], **columns)


def strangers_for(facts: list[Fact]) -> dict[str, str]:
    """The next person of the same relation and language whose answer differs."""
    found = {}
    for number, fact in enumerate(facts):
        alike = (
            f for f in facts[number:] + facts if (f.relation, f.language) == (fact.relation, fact.language)
        )
        found[fact.id] = next((f.subject for f in alike if f.answer != fact.answer), "Nobody")
    return found


def one_run(study: Study, original: Model, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Teach one set of facts. Gives their recall in each condition, and the grafts of single layers."""
    run, facts = study.run, invent(study.pick(PEOPLE, quick=2), seed)
    lessons = {"store": run.folder / "chunks", "epochs": study.pick(EPOCHS, quick=2), "seed": seed}
    taught, tables = teach(original, facts, parts=list(CONTROLS), **lessons), []

    def test(condition: str, model: Model) -> None:
        table = run.table(f"run {seed} {condition}", recall, model, facts, strangers_for(facts))
        tables.append(table.assign(condition=condition, run=seed))

    test(ORIGINAL, original)
    test(TAUGHT, taught)
    for parts, condition in GRAFTS.items():
        with ffnmem.grafted(original, taught, parts):
            test(condition, original)
    for part, condition in CONTROLS.items() if seed < CONTROL_RUNS else ():
        test(condition, teach(original, facts, parts=[part], **lessons))
    first = [replace(fact, paraphrases=()) for fact in facts]
    layers = [
        run.table(
            f"run {seed} {part} by layer", ffnmem.graft, original, first, taught, parts=part, by_layer=True
        )
        for part in CONTROLS
    ]
    return pd.concat(tables), pd.concat(layers)


def over_runs(values: pd.Series, limits: tuple[float, float] = (-np.inf, np.inf)) -> pd.Series:
    """The mean and its 95% t interval. A run's facts share their training, so the runs are the sample."""
    half = stats.t.ppf(0.975, values.count() - 1) * values.sem()
    return (values.mean() + pd.Series({"mean": 0, "low": -half, "high": half})).clip(*limits)


def percent(values: pd.Series) -> str:
    return spread(over_runs(values, (0, 1)), ".0%")


def number(values: pd.Series, form: str = ".1f") -> str:
    return spread(over_runs(values), form)


@themed
def draw_recall(correct: pd.DataFrame) -> Axes:
    """`correct` has a row for each run and a column for each condition."""
    ax, means = axes(None, size=(5.6, 3.6)), correct.apply(over_runs, limits=(0, 1)).T
    y = np.arange(len(means))
    ax.barh(y, means["mean"], color=[GREY] * 2 + [BLUE] * 2 + [PALETTE[5]] * 4 + [GREEN] * 2)
    ax.hlines(y, means["low"], means["high"], color="black", linewidth=1)
    ax.set_yticks(y, means.index)
    ax.invert_yaxis()
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set(
        xlabel="Facts answered correctly (95% interval over runs)",
        title="Which weights carry the taught facts?",
    )
    return ax


def answer(correct: pd.DataFrame) -> list[str]:
    lead = over_runs(correct[FFN] - correct[ATTENTION])
    ahead = (
        "More in the FFN" if lead["low"] > 0 else "More in attention" if lead["high"] < 0 else "Neither leads"
    )
    both = min(over_runs(correct[part] - correct[ORIGINAL])["low"] for part in (FFN, ATTENTION)) > 0
    return [
        "When a model learns new facts, do they end up in its FFN weights or in its attention weights? We "
        f"fine-tuned distilgpt2 on {4 * PEOPLE} invented facts, then copied parts of it back into the "
        "original model.",
        f"{ahead}{', but both hold some' if both else ''}. The FFN weights alone recover "
        f"{percent(correct[FFN])} of the facts, and the attention weights alone "
        f"{percent(correct[ATTENTION])}. The taught model answers {percent(correct[TAUGHT])}, and the "
        f"original {percent(correct[ORIGINAL])}. The FFN is also the larger part, so we compare the two per "
        "parameter below.",
    ]


def evidence(correct: pd.DataFrame, margin: pd.DataFrame, size_ratio: float) -> list[Section]:
    total = margin[TAUGHT] - margin[ORIGINAL]
    ffn, attention = (margin[part] - margin[ORIGINAL] for part in (FFN, ATTENTION))
    alone, last = ffn / attention / size_ratio, (total - attention) / (total - ffn) / size_ratio
    learning = (
        f"In {CONTROL_RUNS} of the runs, we trained two more copies with one part frozen. With only the FFN "
        f"trained, the model answers {percent(correct[CONTROLS['ffn']])} of the facts. With only attention "
        f"trained, it answers {percent(correct[CONTROLS['attention']])}."
    )
    per_parameter = [
        "The margin measures how strongly the answer depends on its subject. Teaching raises it by "
        f"{number(total)} nats. The FFN alone gives {number(ffn)} and attention alone {number(attention)}. "
        f"The remaining {number(total - ffn - attention)} appear only when both are copied. So the effects "
        "don't add up, and a part's share depends on whether the other is there.",
        f"The FFN has {size_ratio:.1f} times as many parameters as attention. If each part is copied alone, "
        f"an FFN parameter adds {number(alone, '.2f')} times as much margin as an attention parameter. If "
        f"each is copied after the other, the ratio is {number(last, '.2f')}. Only a ratio above 1 would "
        "mean that the FFN holds more than its size explains.",
    ]
    if max(over_runs(ratio)["low"] for ratio in (alone, last)) <= 1:
        per_parameter[-1] += " Neither interval lies above 1, so the FFN's size may explain its lead."
    values = (
        "If facts were written into the FFN's values, as the key-value account suggests, the taught model "
        "should lose them with its values. With all its values reverted it answers "
        f"{percent(correct[NO_VALUES])}, and its margin goes from {number(margin[TAUGHT])} to "
        f"{number(margin[NO_VALUES])} nats. With its keys reverted it answers {percent(correct[NO_KEYS])}. "
        f"Copied alone, the values recover {percent(correct[VALUES])} and the keys {percent(correct[KEYS])}."
    )
    if over_runs(correct[NO_VALUES])["low"] > 0.9:
        values += (
            " So recalling these facts needs no new values. That doesn't show that the values are idle: new "
            "keys may fire old values that already promote the answers."
        )
    return [
        Section("Can each part learn the facts alone?", learning),
        Section("Is the FFN ahead only because it is larger?", per_parameter),
        Section("Are the facts in the FFN's values?", values),
    ]


def main(study: Study) -> None:
    run, original = study.run, study.model("distilbert/distilgpt2")
    results = [one_run(study, original, seed) for seed in range(study.pick(RUNS, quick=2))]
    rows, layers = (pd.concat(tables, ignore_index=True) for tables in zip(*results, strict=True))
    correct, reworded, margin = (rows.pivot_table(name, "run", "condition", sort=False) for name in MEASURES)
    columns = {"correct": correct.apply(percent), "correct in a new wording": reworded.apply(percent)}
    run.save(
        "conditions", pd.DataFrame(columns | {"margin": margin.apply(number)}).reset_index(), summary=True
    )
    run.figure("recall", draw_recall(correct))
    run.figure("layers", ffnmem.plot.graft_curve, layers)
    sizes = layers.groupby("parts")["parameters"].sum()
    by_layer = (
        "Each point copies one layer's FFN or attention. Unlike the margin, this gain includes learning what "
        "the answers look like. The intervals here are over the facts of all runs."
    )
    sections = [
        Section("What each set of weights recovers", (), "recall"),
        *evidence(correct, margin, sizes["ffn"] / sizes["attention"]),
        Section("Which layers?", by_layer, "layers"),
        Section("Method", METHOD, "conditions"),
        Section("Limits", LIMITS),
    ]
    run.report("Do new facts go into the FFN or into attention?", answer(correct), sections)


if __name__ == "__main__":
    launch(main)
