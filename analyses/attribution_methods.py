"""Which attribution method finds the neurons that matter most? Each is compared with exact ablation."""

import time
from dataclasses import replace
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from _common import Study, launch
from _wording import spread
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import ffnmem
from ffnmem import Section, sample, summarise
from ffnmem.plot import GREY, PALETTE, themed
from ffnmem.splitting import seed_for

# Each model's language, number of facts, and whether every neuron is zeroed.
MODELS = {
    "openai-community/gpt2": ("en", 10, True),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("en", 10, False),
    "google-bert/bert-base-chinese": ("zh", 3, False),
}
CHEAP = ["activation", "gradient", "relp", "direct", "integrated_gradients"]
TOP, SHORTLIST, RANDOM = 20, 500, 1000
# For a top 20, method="verified" measures this many candidates.
CANDIDATES = 200
METHODS = [*CHEAP, "logprob_increase", "verified", "ablation"]
# The screen of method="verified" was chosen on bundled English facts, so English facts come from elsewhere.
SOURCES = {"en": ("known_1000", None), "zh": ("bundled", "zh")}
LONGEST_PROMPT = 10
DEPTHS = [20, 50, 100, 200, 500]
NEURON = ["fact", "layer", "neuron"]

QUESTION = (
    "Zeroing every neuron in turn shows exactly which ones a model's answer depends on, but takes tens of "
    f"thousands of runs. Which cheaper method finds the true top {TOP}, the neurons whose zeroing lowers the "
    "answer's log-probability most?"
)
METHOD = (
    "Each fact has one wording, and is one that the model answers correctly. English facts come from "
    "known_1000 (Meng et al. 2022), and Chinese ones from the bundled, model-written set. Answers have one "
    "token in English and two in Chinese. Neurons are zeroed where the answer is predicted. Brackets and "
    "error bars are 95% bootstrap intervals over facts.",
    f"verified ranks the neurons with one backward pass, and then zeroes each of the best {CANDIDATES}. Its "
    "rule for choosing them was tuned on bundled English facts, and none of those is used here.",
    "On gpt2 the truth comes from zeroing every neuron. On the other two models only a pool is zeroed: the "
    f"first {SHORTLIST} neurons of each of the five cheap methods, the results of verified, and {RANDOM:,} "
    "random neurons. logprob_increase is costly, so on every model it ranks only the five lists and the "
    "random neurons, which favours it.",
)
LIMITS = (
    "Only gpt2 gives a full test. On the other models, a neuron that every method misses is probably outside "
    "the pool too, so the shares there are upper bounds. The samples are small, and the prompts are short.",
    "Only gradient and relp set out to estimate the effect of zeroing one neuron. Integrated gradients "
    "share out the effect of a whole layer, and direct and logprob_increase ignore later layers. A low share "
    "means that they answer another question, and not that they answer it badly.",
    "Cost is CPU time for one prompt on one thread of a busy machine, so read it as an order of magnitude. "
    "Where a method ran only on the pool, its cost is scaled up from the pool's random neurons.",
)


@ffnmem.splits()
def timed(model: ffnmem.Model, facts: list[ffnmem.Fact], **options: Any) -> pd.DataFrame:
    """`attribute` on one prompt at a time, with each row's `rank` and the CPU `seconds` of its call."""
    tables = []
    for fact in facts:
        start = time.process_time()
        table = ffnmem.attribute(model, fact, **options)
        tables.append(table.assign(seconds=time.process_time() - start, rank=table.index + 1))
    return pd.concat(tables, ignore_index=True)


def known_facts(
    study: Study, model: ffnmem.Model, label: str, language: str, count: int
) -> list[ffnmem.Fact]:
    """Facts that the model answers correctly, in their first wording. They are short, to save time."""
    source, code = SOURCES[language]
    every = [replace(fact, paraphrases=()) for fact in study.facts(source, language=code)]
    if study.quick:
        return every[:2]
    passages = [p for p in ffnmem.tokenize(model, every) if len(p.body) <= LONGEST_PROMPT]
    short = sample([p.fact for p in passages if len(p.targets) == 1 + (language == "zh")], 60, seed=0)
    scores = study.run.table(f"{label}-scores", ffnmem.score, model, short)
    correct = set(scores.loc[scores["correct"], "fact"])
    return sample([f for f in short if f.id in correct and f.answer not in f.prompts[0]], count, seed=0)


def measure(study: Study, name: str) -> pd.DataFrame:
    """Each method's rows for one model. Ablation and the log-probability increase may cover only a pool."""
    language, count, everything = MODELS[name]
    model, label = study.model(name), name.split("/")[1]
    facts = known_facts(study, model, label, language, count)
    size = model.n_layers * model.n_neurons

    def table(part: str, method: str, **options: Any) -> pd.DataFrame:
        found = study.run.table(f"{label}-{part}", timed, model, facts, method=method, **options)
        return found.assign(model=label, method=method, part=part, neurons=size)

    cheap = pd.concat(table(method, method, top_k=study.pick(SHORTLIST, quick=TOP)) for method in CHEAP)
    drawn = [
        (fact.id, *divmod(number, model.n_neurons))
        for fact in facts
        for number in np.random.default_rng(seed_for(0, fact.id)).choice(
            size, study.pick(RANDOM, quick=TOP), replace=False
        )
    ]
    pools = {"shortlist": cheap[NEURON].drop_duplicates(), "random": pd.DataFrame(drawn, columns=NEURON)}
    costly = [
        table(f"{method}-{part}", method, top_k=None, neurons=pool).assign(part=part)
        for method in ("logprob_increase", "ablation")[: 2 - everything]
        for part, pool in pools.items()
    ]
    if everything:
        costly.append(table("all", "ablation", top_k=None))
    verified = table("verified", "verified", top_k=TOP)
    # Its scores are exact, so they also belong to the truth.
    exact = verified.assign(method="ablation", part="shortlist")
    return pd.concat([cheap, *costly, verified, exact], ignore_index=True)


def rankings(rows: pd.DataFrame) -> pd.DataFrame:
    """Each method's rank for each neuron that it scored, over all its calls."""
    ranked = rows.sort_values("score", ascending=False).drop_duplicates(["model", "method", *NEURON])
    return ranked.assign(rank=ranked.groupby(["model", "method", "fact"]).cumcount() + 1)


def true_top(ranked: pd.DataFrame) -> pd.DataFrame:
    return ranked.loc[(ranked["method"] == "ablation") & (ranked["rank"] <= TOP), ["model", *NEURON]]


def recall(ranked: pd.DataFrame) -> pd.DataFrame:
    """The share of the true top 20 among each method's first `depth` neurons."""
    cases = true_top(ranked).merge(pd.DataFrame({"method": METHODS}), how="cross").merge(ranked, how="left")
    cases = cases.merge(pd.DataFrame({"depth": DEPTHS}), how="cross")
    found = summarise(
        cases.assign(found=cases["rank"] <= cases["depth"]), "found", ["model", "method", "depth"]
    )
    return found.rename(columns={"mean": "recall", "n": "facts"})


def cost(rows: pd.DataFrame) -> pd.DataFrame:
    """Mean CPU seconds a prompt. A method that ran on a pool is scaled up from the pool's random part."""
    calls = rows[rows["part"] != "shortlist"].groupby(["model", "method", "fact", "part"], as_index=False)
    calls = calls.agg(seconds=("seconds", "first"), scored=("rank", "size"), neurons=("neurons", "first"))
    calls.loc[calls["part"] == "random", "seconds"] *= calls["neurons"] / calls["scored"]
    return calls.groupby(["model", "method"], as_index=False)["seconds"].mean()


def outside_shortlist(rows: pd.DataFrame, ranked: pd.DataFrame) -> pd.Series:
    """For each model, how many of the true top 20 no cheap method shortlisted."""
    truth = true_top(ranked)
    listed = rows.loc[rows["method"].isin(CHEAP), ["model", *NEURON]].drop_duplicates()
    missed = truth.merge(listed, how="left", indicator=True)["_merge"] == "left_only"
    return missed.groupby(truth["model"].to_numpy(), sort=False).sum()


@themed
def draw(table: pd.DataFrame, x: str, label: str, title: str) -> Figure:
    models = table.groupby("model", sort=False)
    figure, panels = plt.subplots(1, len(models), figsize=(7.0, 3.5), sharey=True)
    for ax, (model, own) in zip(panels, models, strict=True):
        for method, rows in own.groupby("method", sort=False):
            place = METHODS.index(method)
            style = {"color": [*PALETTE[:7], GREY][place], "marker": "osD^vPX*"[place], "markersize": 5}
            errors = [rows["recall"] - rows["low"], rows["high"] - rows["recall"]]
            ax.errorbar(rows[x], rows["recall"], np.abs(errors), label=method, linewidth=1, **style)
        ax.set(title=model, xlabel=label, xscale="log", ylim=(-0.03, 1.05))
        if x == "depth":
            ax.set_xticks(DEPTHS)
        ax.xaxis.set_major_formatter("{x:g}")
        ax.tick_params(which="minor", labelbottom=False)
    panels[0].set_ylabel(f"Share of the true top {TOP} found")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(title)
    return figure


def by_model(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each method and a column for each model, for reading."""
    cells = [spread(row, ".1%") for _, row in table.rename(columns={"recall": "mean"}).iterrows()]
    wide = table.assign(cell=cells).pivot_table("cell", "method", "model", aggfunc="first", sort=False)
    return wide.rename_axis(columns=None).reset_index()


def answer(top: pd.DataFrame) -> str:
    own = top[top["model"] == top["model"].iloc[0]].set_index("method")
    found, facts, seconds = own["recall"], own["facts"].iloc[0], own["seconds"]
    return (
        f"We zeroed every neuron of gpt2 for {facts} facts that no method was tuned on. The default method, "
        f"verified, finds {round(found['verified'] * facts * TOP)} of their {facts * TOP} top neurons, for "
        f"about {seconds['verified'] / seconds['ablation']:.0%} of the cost. The plain gradient finds "
        f"{found['gradient']:.1%}, and integrated gradients, the method of the knowledge-neuron paper, find "
        f"{found['integrated_gradients']:.1%}."
    )


def blind_spots(rows: pd.DataFrame, ranked: pd.DataFrame) -> str:
    first = ranked.loc[(ranked["method"] == "ablation") & (ranked["rank"] == 1), ["model", *NEURON]]
    gradient, verified = (
        first.merge(ranked[ranked["method"] == method], how="left")["rank"]
        for method in ("gradient", "verified")
    )
    return (
        f"A gradient can miss a neuron with a large activation. On {(~(gradient <= CANDIDATES)).sum()} of "
        f"the {len(first)} facts, the single most important neuron is not among the gradient's first "
        f"{CANDIDATES}. verified also shortlists the largest activations, and misses that neuron on "
        f"{verified.isna().sum()} of them. The number of gpt2's true top neurons that none of the five cheap "
        f"methods has among its first {SHORTLIST} is {outside_shortlist(rows, ranked)['gpt2']}."
    )


def main(study: Study) -> None:
    run, rows = study.run, pd.concat([measure(study, name) for name in MODELS], ignore_index=True)
    ranked = rankings(rows)
    order = pd.MultiIndex.from_product([rows["model"].unique(), METHODS], names=["model", "method"])
    recalls = order.to_frame(index=False).merge(recall(ranked))
    top = recalls[recalls["depth"] == TOP].drop(columns="depth").merge(cost(rows))
    screens = recalls[recalls["method"].isin(CHEAP)]
    run.save("found", by_model(top[top["method"] != "ablation"]), summary=True)
    run.save("shortlists", by_model(screens[screens["depth"] == CANDIDATES]), summary=True)
    run.figure(
        "cost", draw(top, "seconds", "CPU seconds a prompt", "What each method finds, against its cost")
    )
    run.figure("depth", draw(screens, "depth", "Length of the shortlist", "What a longer shortlist holds"))

    counts = top.groupby("model", sort=False)["facts"].first()
    found = (
        f"The table gives the share of the true top {TOP} that is in each method's own top {TOP}, over "
        f"{', '.join(f'{count} facts for {model}' for model, count in counts.items())}."
    )
    shortlists = (
        "A cheap method can also just draw up a shortlist, whose neurons are then zeroed one by one. The "
        f"table gives the share of the true top {TOP} that is in a shortlist of {CANDIDATES}."
    )
    sections = [
        Section("Accuracy against cost", (), "cost"),
        Section("Each method's top neurons", found, "found"),
        Section(
            "The cheap methods as shortlists",
            [shortlists, blind_spots(rows, ranked)],
            ["depth", "shortlists"],
        ),
        Section("Method", METHOD),
        Section("Limits", LIMITS),
    ]
    run.report("Which attribution method finds the neurons that matter?", [QUESTION, answer(top)], sections)


if __name__ == "__main__":
    launch(main)
