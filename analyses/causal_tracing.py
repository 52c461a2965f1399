"""Does Meng et al.'s pattern appear: the FFN at the subject's last token, and attention at the end?"""

import math
import random
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from _common import Study, launch
from _wording import listed, spread
from matplotlib.axes import Axes

import ffnmem
from ffnmem import Fact, Model, Section, summarise
from ffnmem.plot import GREY, PALETTE, axes, themed


@dataclass(frozen=True)
class Plan:
    """What is traced on one model. `count` and `longest` (in tokens) are None to take every known fact."""

    model: str
    source: str
    language: str | None
    count: int | None
    longest: int | None
    samples: int

    @property
    def name(self) -> str:
        return self.model.split("/")[1]


GPT2 = Plan("openai-community/gpt2", "known_1000", None, 50, 10, 5)
PLANS = [
    GPT2,
    Plan("openai-community/gpt2-medium", "known_1000", None, 16, 8, 3),
    Plan("google-bert/bert-base-chinese", "bundled", "zh", None, None, 1),
]
EXAMPLE = Fact("法国的首都是", "巴黎", subject="法国")

# Each test's cells, and among them those that should have the larger effect and the smaller.
FFN_TESTS = {
    "At the subject, the FFN beats attention": (
        "role == 'subject_last' and depth < 2 / 3",
        "site == 'ffn'",
        "site == 'attention'",
    ),
    "It does so without layer 0": (
        "role == 'subject_last' and depth < 2 / 3 and not first",
        "site == 'ffn'",
        "site == 'attention'",
    ),
    "The subject's last token beats its first": (
        "site == 'ffn' and depth < 2 / 3",
        "role == 'subject_last'",
        "role == 'subject_first'",
    ),
}
ATTENTION_TESTS = {
    "At the end, late attention beats early": (
        "site == 'attention' and role == 'last'",
        "depth > 2 / 3",
        "depth < 1 / 3",
    ),
    "At the end, late attention beats the FFN": (
        "role == 'last' and depth > 2 / 3",
        "site == 'attention'",
        "site == 'ffn'",
    ),
}
TESTS = FFN_TESTS | ATTENTION_TESTS
SWAPPED = "gpt2-swap"

QUESTION = (
    "Causal tracing hides a prompt's subject with noise, and then restores one internal state at a time to "
    "see which brings the answer back. In GPT-2 XL, Meng et al. (2022) found two such places: the FFNs at "
    "the subject's last token, and late attention at the end of the prompt. Do smaller models show the same?"
)
PATTERN = (
    "Each row of the figure is one part of the paper's pattern. It shows how many more percentage points of "
    "the answer's probability one place restores than another, with a 95% interval over facts. A test passes "
    f"if its whole interval is above zero. {SWAPPED} repeats gpt2's facts with another subject in place of "
    "the noise. The second test leaves out layer 0, whose FFN may only rebuild the token that the noise hid."
)
METHOD = (
    "The GPT-2 models get a random sample of the short prompts in known_1000 (Meng et al. 2022) whose "
    f"answer is their top prediction. Short means at most {PLANS[0].longest} tokens for gpt2 and "
    f"{PLANS[1].longest} for gpt2-medium. bert-base-chinese gets the first wording of every bundled, "
    "model-written Chinese fact that it knows. Facts whose answer can be copied from the subject are left "
    "out.",
    "The subject's embeddings get noise of three standard deviations. The FFN and attention are restored "
    "over a window of a fifth of the layers. The tests of the FFN average over the lower two thirds of the "
    "layers, early means the first third, and late the last. These bands were fixed beforehand. In BERT an "
    "answer has several masks, so all of them are restored together and count as the end of the prompt.",
)
LIMITS = (
    "The paper draws 10 samples of noise for each fact, and this study draws fewer. That adds no bias, and "
    "the intervals include the extra variance. gpt2-medium has few facts. The FFN is compared with "
    "attention only at the subject's last token, though in BERT it may act at the first. A trace shows "
    "where a restored state helps, which need not be where a fact is stored or best edited (Hase et al. "
    "2023)."
)


def tokens(model: Model, text: str) -> int:
    return len(ffnmem.tokenize(model, text)[0].body)


def choose(study: Study, plan: Plan, model: Model) -> tuple[list[Fact], list[Fact], dict[str, object]]:
    """The facts to trace, all those tried, and their counts. known_1000 keeps the paper's rule."""
    tried = [replace(fact, paraphrases=()) for fact in study.facts(plan.source, language=plan.language)]
    if plan.longest and not study.quick:
        tried = [fact for fact in tried if tokens(model, fact.prompts[0]) <= plan.longest]
    table = study.run.table(f"{plan.name}-known", ffnmem.knows, model, tried)
    known = table["known" if plan.source == "bundled" else "correct"]
    usable = set(table["fact"][known & ~table["copyable"]])
    facts = study.pick([fact for fact in tried if fact.id in usable], quick=tried[:3])
    facts = random.Random(0).sample(facts, min(plan.count or len(facts), len(facts)))
    counts = {
        "tried": len(tried),
        "known": int(known.sum()),
        "not copyable": len(usable),
        "traced": len(facts),
    }
    return facts, tried, counts | {"noise samples": plan.samples}


def other_subjects(facts: list[Fact], pool: list[Fact]) -> dict[str, str]:
    """For each fact, a subject of the same relation that has another answer, or failing that of any."""
    rng, swaps = random.Random(0), {}
    for fact in facts:
        others = [f for f in pool if f.answer != fact.answer and f.subject != fact.subject]
        swaps[fact.id] = rng.choice([f for f in others if f.relation == fact.relation] or others).subject
    return swaps


def trace_all(study: Study) -> tuple[pd.DataFrame, pd.DataFrame]:
    """All traces by `run` and `kind`, and each run's counts. `depth` is a layer's place from 0 to 1."""
    tables, counts = [], {}
    for plan in PLANS:
        model = study.model(plan.model)
        facts, tried, counts[plan.name] = choose(study, plan, model)
        kinds = {
            "exact": {"by_role": model.masked},
            "gradient": {"by_role": model.masked, "method": "gradient"},
        }
        for hold in () if model.masked else ("ffn", "attention"):
            kinds[f"hold-{hold}"] = {"sites": "residual", "at": "subject_last", "hold": hold}
        jobs = [(plan.name, kind, options) for kind, options in kinds.items()]
        if plan is GPT2:
            jobs.append((SWAPPED, "exact", {"swap": other_subjects(facts, tried)}))
            counts[SWAPPED] = counts[plan.name] | {"noise samples": 0}
        # The default window is a fifth of the depth, with its extra layer below.
        reaches_first = math.ceil(model.n_layers / 5) // 2 + 1
        for run, kind, options in jobs:
            table = study.run.table(
                f"{run}-{kind}", ffnmem.trace, model, facts, samples=plan.samples, **options
            )
            depth = (table["layer"] + 0.5) / model.n_layers
            tables.append(table.assign(run=run, kind=kind, depth=depth, first=table["layer"] < reaches_first))
    traces = pd.concat(tables, ignore_index=True)
    probs = traces[traces["kind"] == "exact"].drop_duplicates(["run", "fact"]).groupby("run")
    counted = pd.DataFrame.from_dict(counts, orient="index").join(
        probs[["prob_clean", "prob_corrupted"]].mean()
    )
    return traces.assign(points=100 * traces["effect"]), counted.rename_axis("run").reset_index()


def contrasts(exact: pd.DataFrame) -> pd.DataFrame:
    """Paired differences in points of probability, over bands of layers that were fixed beforehand."""

    def mean(where: str) -> pd.Series:
        means = exact.query(where).groupby(["run", "fact"])["points"].mean()
        return means.reindex(pd.MultiIndex.from_frame(exact[["run", "fact"]].drop_duplicates()))

    tests = [
        (mean(f"{where} and {more}") - mean(f"{where} and {less}"))
        .rename("points")
        .reset_index()
        .assign(test=name)
        for name, (where, more, less) in TESTS.items()
    ]
    table = summarise(pd.concat(tests), "points", ["test", "run"])
    return table.assign(
        verdict=np.select([table["low"] > 0, table["high"] < 0], ["holds", "reversed"], "unclear")
    )


def peaks(exact: pd.DataFrame) -> pd.DataFrame:
    rows = exact.query("site != 'residual' and role in ('subject_last', 'last')")
    summary = summarise(rows, "points", ["run", "site", "role", "layer"])
    return summary.loc[summary.groupby(["run", "site", "role"], sort=False)["mean"].idxmax()].reset_index(
        drop=True
    )


def held(traces: pd.DataFrame) -> pd.DataFrame:
    rows = traces.query(
        "site == 'residual' and role == 'subject_last' and depth < 0.5 and kind != 'gradient'"
    )
    rows = rows[rows["run"].isin(rows["run"][rows["kind"] == "hold-ffn"])]
    names = {"exact": "nothing", "hold-ffn": "ffn", "hold-attention": "attention"}
    return summarise(rows.assign(held=rows["kind"].map(names)), "points", ["run", "held"])


def agreement(traces: pd.DataFrame) -> pd.DataFrame:
    """Pearson's r between estimated and exact effects: the median over prompts, and of the means by role."""
    keys = ["run", "site", "fact", "role", "layer", "position"]
    both = traces.pivot_table(index=keys, columns="kind", values="effect", sort=False)[
        ["exact", "gradient"]
    ].dropna()

    def correlation(rows: pd.DataFrame) -> float:
        return rows["exact"].corr(rows["gradient"])

    one = both.groupby(["run", "site", "fact"], sort=False).apply(correlation)
    means = both.groupby(["run", "site", "role", "layer"], sort=False).mean()
    columns = {
        "r within a prompt": one.groupby(["run", "site"], sort=False).median(),
        "r of the means": means.groupby(["run", "site"], sort=False).apply(correlation),
    }
    return pd.DataFrame(columns).reset_index()


@themed
def draw_tests(tests: pd.DataFrame) -> Axes:
    ax = axes(None, size=(7, 4))
    for number, (name, rows) in enumerate(tests.groupby("run", sort=False)):
        y = rows["test"].map(list(TESTS).index) + 0.18 * (number - 1.5)
        ax.hlines(y, rows["low"], rows["high"], color=PALETTE[number], linewidth=1.2)
        ax.plot(rows["mean"], y, "os^D"[number], color=PALETTE[number], markersize=4, label=name)
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.set_yticks(range(len(TESTS)), TESTS)
    ax.invert_yaxis()
    ax.set(xlabel="Lead in points of probability (95% interval)", title="Five tests of the paper's pattern")
    ax.figure.legend(loc="outside lower center", ncols=4)
    return ax


def answer(tests: pd.DataFrame) -> str:
    noised = tests[tests["run"] != SWAPPED]
    holds = noised.pivot_table("verdict", "run", "test", lambda v: (v == "holds").all(), sort=False) == 1
    ffn, attention = holds[list(FFN_TESTS)], holds[list(ATTENTION_TESTS)].all(axis=1)
    lead = "Yes" if holds.all(axis=None) else "Only in part" if holds.any(axis=None) else "No"
    swapped = tests[(tests["run"] == SWAPPED) & tests["test"].isin(list(FFN_TESTS))]
    return (
        f"{lead}. Late attention passes both of its tests in {listed(holds.index[attention], 'no model')}. "
        "The FFNs at the subject pass all three of theirs in "
        f"{listed(ffn.index[ffn.all(axis=1)], 'no model')}, and none of them in "
        f"{listed(ffn.index[~ffn.any(axis=1)], 'no model')}. The way of hiding the subject matters: with "
        f"another subject in place of noise, gpt2 passes {(swapped['verdict'] == 'holds').sum()} of the "
        "three."
    )


def about_peaks(tops: pd.DataFrame) -> str:
    ffn = tops.query("site == 'ffn' and role == 'subject_last'")
    places = (f"{spread(row, '.1f')} in layer {row.layer} of {row.run}" for _, row in ffn.iterrows())
    return (
        "The curves show the mean effect of restoring each place. At the subject's last token, the most "
        f"points that the FFN restores are {listed(places)}. A peak is chosen after the fact, so it is a "
        "little too high. In GPT-2 XL, Meng et al. report a peak of 6.6 points, against 1.6 for attention."
    )


def about_holding(table: pd.DataFrame) -> list[str]:
    return [
        "We restored the residual stream at the subject's last token in the lower half of the layers, and "
        "froze that token's later FFNs, or its later attention, at their values under noise. If the FFNs "
        "recall the fact, freezing them should remove most of the effect.",
        " ".join(
            f"In {name}, {row['ffn'] / row['nothing']:.0%} of the effect is left with the FFNs frozen, and "
            f"{row['attention'] / row['nothing']:.0%} with attention frozen."
            for name, row in table.pivot(index="run", columns="held", values="mean").iterrows()
        ),
    ]


def about_estimate(table: pd.DataFrame) -> str:
    sites = {"residual": "the residual stream", "ffn": "the FFN", "attention": "attention"}
    ranges = (
        f"{r.min():.2f} to {r.max():.2f} for {sites[str(site)]}"
        for site, r in table.groupby("site", sort=False)["r within a prompt"]
    )
    return (
        "One backward pass can estimate all of a trace. Within the median prompt, that estimate's "
        f"correlation with the exact effects is, depending on the model, {listed(ranges)}."
    )


def main(study: Study) -> None:
    run = study.run
    traces, counts = trace_all(study)
    exact = traces[traces["kind"] == "exact"]
    for name, rows in exact.groupby("run", sort=False):
        run.figure(name, ffnmem.plot.trace_roles, ffnmem.mean_by_role(rows), title=f"Mean effects on {name}")
    chinese = study.model(PLANS[-1].model)
    example = run.table("example-trace", ffnmem.trace, chinese, [EXAMPLE], samples=study.pick(10, quick=1))
    run.figure("example", ffnmem.plot.trace_map, example)

    tables = {"facts": counts, "contrasts": contrasts(exact), "peaks": peaks(exact)}
    tables |= {"held": held(traces), "agreement": agreement(traces)}
    for name, table in tables.items():
        run.save(name, table, summary=True)
    run.figure("tests", draw_tests(tables["contrasts"]))
    one_prompt = f"This is the trace of {EXAMPLE.prompt} → {EXAMPLE.answer} in {PLANS[-1].name}."
    sections = [
        Section("The five tests", PATTERN, ["tests", "contrasts"]),
        Section("Does the subject's state act through its FFNs?", about_holding(tables["held"]), "held"),
        Section("Where is the effect?", about_peaks(tables["peaks"]), [*exact["run"].unique(), "peaks"]),
        Section("One prompt, token by token", one_prompt, "example"),
        Section("Is the gradient's estimate good enough?", about_estimate(tables["agreement"]), "agreement"),
        Section("Method", METHOD, "facts"),
        Section("Limits", LIMITS),
    ]
    title = "Does causal tracing point to the FFNs at the subject?"
    run.report(title, [QUESTION, answer(tables["contrasts"])], sections)


if __name__ == "__main__":
    launch(main)
