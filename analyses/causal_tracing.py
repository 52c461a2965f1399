"""Does Meng et al.'s pattern appear: the FFN at the subject's last token, and attention at the end?"""

import math
import random
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from _common import Study, launch
from _wording import spread

import ffnmem
from ffnmem import Fact, Model, Section, summarise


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

# Each claim's cells, and among them those that should have the larger effect and the smaller.
TESTS = {
    "The FFN beats attention at the last subject token": (
        "role == 'subject_last' and depth < 2 / 3",
        "site == 'ffn'",
        "site == 'attention'",
    ),
    "The FFN beats attention there in windows without layer 0": (
        "role == 'subject_last' and depth < 2 / 3 and not first",
        "site == 'ffn'",
        "site == 'attention'",
    ),
    "The FFN matters more at the last subject token than at the first": (
        "site == 'ffn' and depth < 2 / 3",
        "role == 'subject_last'",
        "role == 'subject_first'",
    ),
    "Attention at the last token matters more late than early": (
        "site == 'attention' and role == 'last'",
        "depth > 2 / 3",
        "depth < 1 / 3",
    ),
    "Late attention beats the FFN at the last token": (
        "role == 'last' and depth > 2 / 3",
        "site == 'attention'",
        "site == 'ffn'",
    ),
}
PAPER = "On GPT-2 XL, Meng et al. report a peak of 6.6 points, against 1.6 for attention."
METHOD = [
    "The GPT-2 models get a random sample of the short prompts in known_1000 (Meng et al. 2022) whose "
    f"answer is their top prediction: at most {PLANS[0].longest} tokens for gpt2 and {PLANS[1].longest} for "
    "gpt2-medium, with no BOS. bert-base-chinese gets the first wording of every bundled, model-written "
    "Chinese fact that it knows. Facts whose answer can be copied from the subject are left out.",
    "The subject's embeddings get noise of three standard deviations. The paper draws 10 samples a fact "
    "and this study draws fewer, as the table says. That adds no bias, and the intervals include the extra "
    "variance. The FFN and attention are restored over a fifth of the layers. On BERT all tokens of a role "
    "are restored together, because an answer has several masks; its last token is all of them.",
]
PATTERN = (
    "Each contrast is a paired difference of mean effects, and holds if its interval is above zero. The "
    "FFN's contrasts cover the lower two thirds of the layers. Early is the first third, and late the "
    "last. Layer 0 is set apart because its FFN may only rebuild the token that the noise hid. The peaks "
    "are chosen after the fact, so they are a little too high."
)
HOLDING = (
    "The residual stream is restored at the last subject token in the lower half of the layers, while that "
    "token's later FFN or attention outputs stay at their corrupted values."
)
ESTIMATE = "One backward pass per noise sample estimates every cell. r compares it with the exact effects."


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
            jobs.append(("gpt2-swap", "exact", {"swap": other_subjects(facts, tried)}))
            counts["gpt2-swap"] = counts[plan.name] | {"noise samples": 0}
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


def findings(counts: pd.DataFrame, tests: pd.DataFrame, tops: pd.DataFrame) -> list[str]:
    traced = ", ".join(f"{row.traced} on {row.run}" for row in counts.itertuples() if row.run != "gpt2-swap")
    holding = (tests["verdict"] == "holds").groupby([tests["run"], tests["test"]], sort=False).all().unstack()
    early, late = (
        ", ".join(holding.index[holding[names].all(axis=1)]) or "no model"
        for names in (list(TESTS)[:3], list(TESTS)[3:])
    )
    never = ", ".join(holding.index[~holding[list(TESTS)[:3]].any(axis=1)]) or "no model"
    texts = [
        f"The paper's FFN site, at the last subject token, passes all three of its tests on {early}, and "
        f"none on {never}. Its "
        f"attention site, late at the last token, passes both of its tests on {late}.",
        f"Known facts traced: {traced}. gpt2-swap repeats gpt2's with another subject in place of the noise. "
        "Effects are points of the answer's probability regained, with 95% intervals over facts.",
    ]
    for name, rows in tests.groupby("test", sort=False):
        results = "; ".join(f"{row.run}: {row.verdict}, {spread(row)}" for _, row in rows.iterrows())
        texts.append(
            f"{name}: holds in {(rows['verdict'] == 'holds').sum()} of {len(rows)} runs ({results})."
        )
    ffn = tops.query("site == 'ffn' and role == 'subject_last'")
    places = "; ".join(f"{row.run}: layer {row.layer}, {spread(row)}" for _, row in ffn.iterrows())
    return [*texts, f"The FFN's peak at the last subject token is at {places}. {PAPER}"]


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
    left = tables["held"].pivot(index="run", columns="held", values="mean")
    severed = " ".join(
        f"On {name}, {row['ffn'] / row['nothing']:.0%} of the effect is left with the FFN held, and "
        f"{row['attention'] / row['nothing']:.0%} with attention held."
        for name, row in left.iterrows()
    )
    by_site = tables["agreement"].groupby("site", sort=False)["r within a prompt"]
    ranges = ", ".join(f"{r.min():.2f} to {r.max():.2f} for {site}" for site, r in by_site)
    sections = [
        Section("Method", METHOD, ["facts"]),
        Section("The paper's pattern", PATTERN, ["contrasts", "peaks", *exact["run"].unique()]),
        Section("Holding a sub-layer", [HOLDING, severed], ["held"]),
        Section(
            "The gradient estimate", [ESTIMATE, f"Across models the median r is {ranges}."], ["agreement"]
        ),
        Section(
            "One prompt, token by token",
            f"{EXAMPLE.prompt} → {EXAMPLE.answer} on {PLANS[-1].name}.",
            ["example"],
        ),
    ]
    run.report("Causal tracing", findings(counts, tables["contrasts"], tables["peaks"]), sections)


if __name__ == "__main__":
    launch(main)
