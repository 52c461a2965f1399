"""Do FFNs hold a fact and a few heads route it? Circuits on three models, and in two languages."""

from dataclasses import replace

import matplotlib.pyplot as plt
import pandas as pd
from _common import Study, launch
from _known import MODELS, known
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import ffnmem
from ffnmem import Fact, Model, Patch, Section

FACTS = {"bert-base-chinese": 40, "gpt2-medium": 40, "SmolLM2-360M": 40}
MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
BILINGUAL_FACTS, PEERS = 8, 3
EVERY_TEST = (
    "These are medians over facts, as shares of the answer. Necessity is the share that is lost without a "
    "stage's units, and sufficiency is the share that they bring alone. The rows marked writes divide the "
    "answer's margin between all heads and all FFNs, by the direct path alone."
)


@ffnmem.splits()
def circuits(model: Model, facts: list[Fact], *, controls: list[Fact]) -> dict[str, pd.DataFrame]:
    """Each fact's tests and heads, and how well its 50 strongest edges were estimated."""
    found = [ffnmem.circuit(model, fact, controls=controls) for fact in facts]
    agreement = [own.edges["estimate"].corr(own.edges["exact"]) for own in found]
    return {
        "tests": pd.concat(own.tests for own in found).reset_index(drop=True),
        "heads": pd.concat(
            own.heads.assign(relation=f.relation) for own, f in zip(found, facts, strict=True)
        ).reset_index(drop=True),
        "edges": pd.DataFrame({"fact": [str(fact.id) for fact in facts], "r": agreement}),
    }


@ffnmem.splits()
def across(model: Model, facts: list[Fact], *, controls: list[Fact]) -> pd.DataFrame:
    """Each language's transplant, with the neurons or the heads that were found in either language."""
    by_id, rows = {fact.id: fact for fact in controls}, []
    for fact in facts:
        both = {language: by_id[fact.id[:-2] + language] for language in ("en", "zh")}
        found = {language: ffnmem.circuit(model, own, controls=controls) for language, own in both.items()}
        shared = len(found["en"].heads.merge(found["zh"].heads, on=["layer", "head"])) / len(
            found["en"].heads
        )
        for language, own in both.items():
            source = replace(own, paraphrases=())
            kin = [
                f
                for f in controls
                if (f.relation, f.language) == (own.relation, language) and f.answer != own.answer
            ]
            bases = [source.with_subject(other.subject) for other in ffnmem.sample(kin, PEERS, seed=0)]
            plain, whole = (ffnmem.score(model, some)["prob"].mean() for some in (bases, source))
            moving = {name: Patch(c.subject_neurons, source, at="subject") for name, c in found.items()}
            moved = {
                name: ffnmem.measure(model, bases, one)["prob_after"].mean() for name, one in moving.items()
            }
            for name, circuit in found.items():
                held = pd.concat(
                    ffnmem.measure(model, b, [moving[language], Patch(circuit.heads, b)]) for b in bases
                )
                rows.append(
                    {
                        "fact": f"{fact.id[:-3]}",
                        "tested_in": language,
                        "found_in": "the same language" if name == language else "the other language",
                        "neurons_carry": (moved[name] - plain) / (whole - plain),
                        "heads_stop": (moved[language] - held["prob_after"].mean())
                        / (moved[language] - plain),
                        "heads_shared": shared,
                    }
                )
    return pd.DataFrame(rows)


def measured(study: Study, name: str) -> dict[str, pd.DataFrame]:
    source, language = MODELS[name]
    model, bundled = study.model(source), ffnmem.load_facts("bundled", language=language)
    facts = known(study, f"{name}_known", model, bundled, bundled, study.pick(FACTS[name], quick=2))
    return study.run.table(name, circuits, model, facts, controls=bundled)


def bilingual(study: Study) -> pd.DataFrame:
    model, bundled = study.model(MULTILINGUAL), ffnmem.load_facts("bundled")
    count = study.pick(BILINGUAL_FACTS, quick=1)
    chinese = known(
        study, "bilingual_zh", model, [f for f in bundled if f.language == "zh"], bundled, 3 * count
    )
    english = [f for f in bundled if f.language == "en" and f.id[:-2] + "zh" in {own.id for own in chinese}]
    return study.run.table(
        "bilingual",
        across,
        model,
        known(study, "bilingual_en", model, english, bundled, count),
        controls=bundled,
    )


def recurring(heads: pd.DataFrame) -> pd.DataFrame:
    """Each model's five commonest heads, and the share of its facts and relations that use them."""
    counts = heads.groupby(["model", "layer", "head"], sort=False)[["fact", "relation"]].nunique()
    shares = counts.div(heads.groupby("model")[["fact", "relation"]].nunique(), level="model")
    shares.columns = ["share_of_facts", "share_of_relations"]
    return (
        shares.sort_values("share_of_facts", ascending=False, kind="stable")
        .groupby("model")
        .head(5)
        .sort_index(level="model", sort_remaining=False)
        .reset_index()
    )


def main(study: Study) -> None:
    run, found = study.run, {name: measured(study, name) for name in FACTS}
    tests, heads, edges = (
        pd.concat(own[table].assign(model=name) for name, own in found.items())
        for table in ("tests", "heads", "edges")
    )
    full = tests.sort_values("k", kind="stable").groupby(["model", "stage", "test", "choice", "fact"]).last()
    by_fact = full["value"].unstack(["stage", "test", "choice"])
    carried, stopped = (
        by_fact["subject_neurons", "sufficiency", "found"],
        by_fact["heads", "necessity", "found"],
    )
    medians = full["value"].groupby(["stage", "test", "choice", "model"]).median().unstack()[list(FACTS)]
    overview = pd.DataFrame(
        {
            "facts": carried.groupby("model").size(),
            "subject_neurons": full["k"]
            .xs(("subject_neurons", "sufficiency", "found"), level=[1, 2, 3])
            .groupby("model")
            .median(),
            "carried": carried.groupby("model").median(),
            "stopped": stopped.groupby("model").median(),
            "holds_for": ((carried > 0.5) & (stopped > 0.5)).groupby("model").sum(),
            "edge_r": edges.groupby("model")["r"].median(),
            "lowest_edge_r": edges.groupby("model")["r"].min(),
        }
    ).loc[list(FACTS)]
    run.save("overview", overview.reset_index(), summary=True)
    run.save("tests", medians.round(3).add(0).reset_index(), summary=True)
    common = run.save("recurring_heads", recurring(heads), summary=True)
    holding = tests.query("stage == 'heads' and test == 'necessity'")
    run.figure("holding_heads", curves, holding[["model", "choice", "k", "value"]])
    both = bilingual(study)
    shares = both.groupby("found_in", sort=False)[["neurons_carry", "heads_stop"]].median()
    run.save("languages", shares.reset_index(), summary=True)

    same, other = (shares.loc[f"the {which} language"] for which in ("same", "other"))
    leading = common.groupby("model").first()
    holds, total = overview["holds_for"].sum(), overview["facts"].sum()
    findings = [
        "When a model recalls a fact, do FFN neurons at the subject hold it, and a few attention heads "
        "take it to the answer? We copied the activations of a fact's neurons into prompts about other "
        "subjects, which is called a transplant. We then froze some heads, to see whether the answer still "
        "arrived.",
        f"{'Yes, for most facts' if 2 * holds > total else 'Not for most facts'}. For {holds} of {total} "
        f"facts that {len(FACTS)} models know, the neurons carry over half of the answer, and freezing at "
        "most 12 heads stops over half of that.",
    ]
    sizes = [
        f"On {row.Index}, the account holds for {row.holds_for} of {row.facts} facts. The median fact has "
        f"{row.subject_neurons:,.0f} neurons. They carry {row.carried:.0%} of the answer, and its heads "
        f"stop {row.stopped:.0%} of that."
        for row in overview.itertuples()
    ]
    recurs = [
        f"On {row.Index}, head {row.layer}.{row.head} is in {row.share_of_facts:.0%} of the circuits."
        for row in leading.itertuples()
    ]
    languages = (
        f"We took {both['fact'].nunique()} facts that multilingual BERT knows in English and in Chinese. "
        f"Heads found in the other language stop a median of {other['heads_stop']:.0%} of a transplant, "
        f"against {same['heads_stop']:.0%} for those found in the same one. Neurons found in the other "
        f"language carry {other['neurons_carry']:.0%}, against {same['neurons_carry']:.0%}."
    )
    method = (
        "The circuit function ran with its defaults on bundled facts, which are model-written, that "
        "each model knows "
        "and can't copy. Subjects on which the searches were tuned are left out. Shares are medians over "
        "facts, each measured on wordings and subjects that chose no units. They can pass 100%, since a "
        "transplant can make an answer likelier than it is in its own prompt. edge_r correlates the "
        "estimated and exact effects of a circuit's 50 strongest edges. The "
        "manual, in docs/verdict.md, defines the tests."
    )
    limits = (
        "A circuit shows one route that suffices under a transplant, and the model may have others. The "
        "bilingual sample is small. There, each language is tested in its first "
        "wording with three other subjects, which may have helped to choose its own units, so the "
        "comparison favours the same language."
    )
    sections = [
        Section(
            "How many heads does it take?",
            "Lines are medians, and bands hold the middle half of facts.",
            "holding_heads",
        ),
        Section("How small are the circuits?", sizes, "overview"),
        Section(
            "Which heads recur?", " ".join(["Head 9.1 is head 1 of layer 9.", *recurs]), "recurring_heads"
        ),
        Section("Does the route carry over between languages?", languages, "languages"),
        Section("Every test", EVERY_TEST, "tests"),
        Section("Method", method),
        Section("Limits", limits),
    ]
    run.report("Do FFNs hold a fact, and a few heads route it?", findings, sections)


@ffnmem.plot.themed
def curves(table: pd.DataFrame) -> Figure:
    figure, ax = plt.subplots(figsize=(4.6, 3.6), layout="constrained")
    for number, (name, rows) in enumerate(table.groupby("model", sort=False)):
        quartiles = rows.groupby(["choice", "k"])["value"].quantile([0.25, 0.5, 0.75]).unstack()
        found, colour, marker = quartiles.loc["found"], ffnmem.plot.PALETTE[number], "os^"[number]
        ax.fill_between(found.index, found[0.25], found[0.75], color=colour, alpha=0.15, linewidth=0)
        ax.plot(found[0.5], marker=marker, color=colour, label=name)
        ax.plot(quartiles.loc["random"][0.5], "x", color=colour)
    ax.plot([], [], "x", color="0.4", label="Matched random heads")
    ax.set_title("How much of a transplant do frozen heads stop?")
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.set(xlabel="Heads frozen at the answer", ylabel="Transplanted answer that is lost")
    ax.legend()
    return figure


if __name__ == "__main__":
    launch(main)
