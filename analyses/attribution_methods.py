"""Every attribution method against exact ablation: recall of the true top 20, against cost."""

import time
from dataclasses import replace
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from _common import Study, launch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import ffnmem
from ffnmem import Section, sample, summarise
from ffnmem.plot import BLACK, GREY, PALETTE, themed
from ffnmem.splitting import seed_for

# Each model's language, number of facts, and whether every neuron is zeroed.
MODELS = {
    "openai-community/gpt2": ("en", 10, True),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("en", 10, False),
    "google-bert/bert-base-chinese": ("zh", 3, False),
}
CHEAP = ["activation", "gradient", "relp", "direct", "integrated_gradients"]
TOP, SHORTLIST, RANDOM = 20, 500, 1000
# The fewest candidates that method="verified" measures, as it does for a top 20.
FEWEST_CANDIDATES = 200
SCREEN = "gradient with large activations"
METHODS = [*CHEAP, "logprob_increase", "verified", "ablation", SCREEN]
DEPTHS = [20, 50, 100, 200, 300, 500]
NEURON = ["fact", "layer", "neuron"]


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
    """Bundled facts in their first wording. Answers are short, to save time."""
    every = [replace(fact, paraphrases=()) for fact in study.facts(language=language)]
    if study.quick:
        return every[:2]
    short = [p.fact for p in ffnmem.tokenize(model, every) if len(p.targets) == 1 + (language == "zh")]
    table = study.run.table(f"{label}-known", ffnmem.knows, model, sample(short, 40, seed=0), controls=every)
    known = set(table.loc[table["known"] & ~table["copyable"], "fact"])
    return sample([fact for fact in short if fact.id in known], count, seed=0)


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
    verified = table("verified", "verified", top_k=100)
    # At this top_k it has its fewest candidates. Its scores are exact, so they also belong to the truth.
    narrow = table("verified-20", "verified", top_k=TOP).assign(method=SCREEN)
    exact = verified.assign(method="ablation", part="shortlist")
    return pd.concat([cheap, *costly, verified, narrow, exact], ignore_index=True)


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
    figure, panels = plt.subplots(1, len(models), figsize=(9.0, 3.6), sharey=True)
    for ax, (model, own) in zip(panels, models, strict=True):
        for method, rows in own.groupby("method", sort=False):
            style = {
                "color": [*PALETTE[:7], GREY, BLACK][METHODS.index(method)],
                "marker": "osD^vPX+X"[METHODS.index(method)],
            }
            spread = [rows["recall"] - rows["low"], rows["high"] - rows["recall"]]
            ax.errorbar(
                rows[x], rows["recall"], np.abs(spread), label=method, markersize=5, linewidth=1, **style
            )
        ax.set(title=model, xlabel=label, xscale="log", ylim=(-0.03, 1.03))
        if x == "depth":
            ax.set_xticks([20, 50, 100, 200, 500])
        ax.xaxis.set_major_formatter("{x:g}")
        ax.tick_params(which="minor", labelbottom=False)
    panels[0].set_ylabel("Share of the true top 20 (95% interval)")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(title)
    return figure


def listing(values: pd.Series, form: str) -> str:
    return ", ".join(form.format(name, value) for name, value in values.items())


def main(study: Study) -> None:
    rows = pd.concat([measure(study, name) for name in MODELS], ignore_index=True)
    ranked = rankings(rows)
    order = pd.MultiIndex.from_product([rows["model"].unique(), METHODS], names=["model", "method"])
    recalls = order.to_frame(index=False).merge(recall(ranked))
    top = (
        recalls[(recalls["depth"] == TOP) & (recalls["method"] != SCREEN)]
        .drop(columns="depth")
        .merge(cost(rows))
    )
    screens = recalls[
        recalls["method"].isin(CHEAP)
        | ((recalls["method"] == SCREEN) & (recalls["depth"] == FEWEST_CANDIDATES))
    ]
    deep = screens.pivot_table(index=["model", "method"], columns="depth", values="recall", sort=False)
    study.run.save("methods", top, summary=True)
    study.run.save("screens", deep.add_prefix("first ").rename_axis(columns=None).reset_index(), summary=True)
    study.run.figure(
        "cost",
        draw(top, "seconds", "CPU seconds a prompt", "What each method's own top 20 finds, against its cost"),
    )
    study.run.figure(
        "depth", draw(screens, "depth", "Candidates", "What each screen finds among its first candidates")
    )

    recall_of, seconds_of = (
        top.pivot_table(name, "model", "method", sort=False) for name in ("recall", "seconds")
    )
    screened = deep[FEWEST_CANDIDATES].groupby("method").mean().sort_values(ascending=False)
    shortcuts = recall_of.drop(columns=["verified", "ablation"]).mean().sort_values(ascending=False)
    first = ranked.loc[(ranked["method"] == "ablation") & (ranked["rank"] == 1), ["model", *NEURON]]
    blind = first.merge(ranked[ranked["method"] == "gradient"], how="left")["rank"]
    savings = listing(seconds_of["ablation"] / seconds_of["verified"], "1/{1:.0f} on {0}")
    found = listing(recall_of["verified"], "{1:.1%} on {0}")
    trusted, screening = listing(shortcuts, "{} {:.0%}"), listing(screened, "{} {:.1%}")
    facts = listing(top.groupby("model", sort=False)["facts"].first(), "{1} for {0}")
    outside = listing(outside_shortlist(rows, ranked), "{1} on {0}")
    findings = [
        "Of the 20 neurons whose zeroing lowers the answer most, the default method, verified, finds "
        f"{found}. Against exact ablation of every neuron it costs {savings}. Only gpt2 is checked against "
        "every neuron: for the others the truth comes from a pool, so recall is an upper bound, and the "
        "cost of ablation is scaled up.",
        "Taken on trust, the other methods' own top 20 hold this much of the true one, on average over the "
        f"models: {trusted}.",
        f"As a screen of {FEWEST_CANDIDATES} candidates they find: {screening}. The best is "
        f"{screened.index[0]}, and verified uses {SCREEN}.",
        f"The gradient's first {SHORTLIST} lack the single most important neuron on {blind.isna().sum()} of "
        f"the {len(blind)} facts. So a quarter of verified's candidates are the neurons with the largest "
        "activation, of either sign, times their layer's typical gradient. That rule was chosen on the "
        "English facts here, which flatters it on them; the Chinese ones took no part.",
    ]
    protocol = [
        f"Known facts from the bundled, model-written set, one wording each: {facts}. Neurons are changed "
        "at the answer's positions. English answers are one token and Chinese ones two. Intervals resample "
        "the facts. Cost is CPU time for one prompt alone; batches cost less a prompt.",
        f"On gpt2 every neuron is zeroed. On the others the truth comes from a pool: the first {SHORTLIST} "
        f"neurons of each of {', '.join(CHEAP)}, verified's results, and {RANDOM:,} random ones. A neuron "
        "that they all miss is probably outside it, so recall there is an upper bound. The count of true "
        f"top-20 neurons outside the first five lists is {outside}; only gpt2's is a full count.",
        "logprob_increase is ranked within those lists and the random neurons on every model, which "
        "favours it. Where a method ran on the pool, its cost is scaled up from the random part.",
        "Only the gradient and RelP set out to estimate this effect. Integrated gradients share out a "
        "whole layer's, and direct and logprob_increase ignore later layers, so a low recall says that "
        "they answer another question.",
    ]
    sections = [
        Section("Recall against cost", protocol, ["cost", "methods"]),
        Section("Screens", (), ["depth", "screens"]),
    ]
    study.run.report("Attribution methods against exact ablation", findings, sections)


if __name__ == "__main__":
    launch(main)
