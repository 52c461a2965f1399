"""Are facts stored in the FFN weights? The verdict's questions, on four models."""

import matplotlib.pyplot as plt
import pandas as pd
from _common import Study, launch
from _known import MODELS, known, ravel_cities
from matplotlib.figure import Figure

import ffnmem
from ffnmem import Section, Verdict

# The larger models take up to a minute a fact on one core.
FACTS = {"bert-base-chinese": 60, "bert-base-cased": 24, "gpt2-medium": 16, "SmolLM2-360M": 8}
CITIES = 40
QUESTIONS = {
    "known": "Known",
    "in_ffn": "In the subject's FFNs",
    "beyond_name": "More than the name",
    "few_neurons": "In few neurons",
    "own_neurons": "In its own neurons",
    "routed": "Routed by few heads",
}


def verdict_on(study: Study, name: str) -> Verdict:
    source, language = MODELS[name]
    model, count = study.model(source), study.pick(FACTS[name], quick=2)
    bundled = study.facts("bundled", language=language)
    cities = ravel_cities(study, bundled, CITIES) if language == "en" else []
    controls = [*bundled, *cities]
    facts = known(study, f"{name}_cities", model, cities, controls, count // 4) if cities else []
    facts += known(study, f"{name}_known", model, bundled, controls, count - len(facts))
    facts.sort(key=lambda fact: fact.relation)
    return study.run.table(name, ffnmem.verify, model, facts, controls=controls, samples=19, baselines=False)


def stacked(verdicts: dict[str, Verdict], member: str) -> pd.DataFrame:
    return pd.concat(getattr(v, member).assign(model=name) for name, v in verdicts.items()).reset_index(
        drop=True
    )


def measures(verdicts: dict[str, Verdict]) -> pd.DataFrame:
    """Medians over facts. A mean would follow the few transplants that overshoot a weak answer many times."""
    shares, curves, answers, labels = (
        stacked(verdicts, m) for m in ("shares", "curves", "answers", "labels")
    )
    parts = [
        shares.assign(measure=shares["readout"] + ": share of " + shares["part"], value=shares["share"]),
        curves.query("k == 200 and curve == 'transplant'").assign(
            measure=lambda rows: "carried by 200 neurons, " + rows["choice"], value=lambda rows: rows["share"]
        ),
        answers.query("question == 'beyond_name'").assign(measure="sparing: answer moved"),
        labels.assign(measure="sparing: name kept", value=labels["name_kept"]),
        labels.assign(measure="neurons that carry half", value=labels["carry_50"]),
        labels.assign(measure="neurons that erase half", value=labels["erase_50"]),
    ]
    rows = pd.concat(part[["model", "measure", "value"]] for part in parts if len(part)).astype(
        {"value": float}
    )
    return (
        rows.groupby(["measure", "model"], sort=False)["value"]
        .median()
        .unstack()
        .reindex(columns=list(verdicts))
    )


def main(study: Study) -> None:
    run, verdicts = study.run, {name: verdict_on(study, name) for name in MODELS}
    run.forget(*verdicts)  # Their rows hold RAVEL's cities, and are too many to read.
    stored, answers, labels = (stacked(verdicts, member) for member in ("stored", "answers", "labels"))
    whole = pd.crosstab(stored["model"], stored["stored"]).reindex(
        index=list(MODELS), columns=["yes", "partly", "no", "unclear"], fill_value=0
    )
    tally = answers.groupby(["model", "question"], sort=False)["answer"].value_counts().unstack(fill_value=0)
    tally = tally.reindex(columns=["yes", "unclear", "no"], fill_value=0).reset_index()
    medians = measures(verdicts)
    run.save("stored", whole.reset_index(), summary=True)
    run.save("answers", tally, summary=True)
    run.save("medians", medians.reset_index(), summary=True)
    run.save("labels", pd.crosstab(labels["model"], labels["label"]).reset_index(), summary=True)
    run.figure("questions", bars, tally)

    total, yes = len(stored), tally.groupby("question")["yes"].sum()
    by_model = ", ".join(f"{row['yes']} of {row.sum()} on {name}" for name, row in whole.iterrows())
    owners = ", ".join(f'"{label}" for {count}' for label, count in labels["label"].value_counts().items())
    findings = [
        f"Are known facts stored in the FFN weights? For {yes['in_ffn']} of {total}, the FFNs at the "
        f"subject carry over half of the answer. For {whole['yes'].sum()}, their neurons also move that "
        f"answer without moving the subject's name, which is the full yes: {by_model}. The answer is no "
        f"for {whole['no'].sum()}. For the rest, the tests leave it open.",
        f"At most 0.5% of the neurons carry half of the answer for {yes['few_neurons']} facts, and a "
        f"few heads take it to the answer for {yes['routed']}.",
        f"The neurons that erase a fact are that fact's own for {yes['own_neurons']}. The labels are "
        f"{owners}.",
    ]
    method = (
        "Each model was asked about a sample of the bundled facts, which are model-written, and verify "
        "ran with its defaults on those that it knows and can't copy, with 19 random sets. On the English "
        "models, up to a quarter of the facts are the country, language or continent of a city from RAVEL "
        "(Huang et al. 2024), asked in the bundled wordings. All bundled facts and 40 such cities are the "
        "controls. Subjects on which the searches were tuned are left out. The "
        "manual, in docs/verdict.md, gives the rules."
    )
    limits = (
        "An unclear answer mostly means that a search fell short or that an interval spans its threshold, "
        "and is no evidence against storage. The facts are well-known ones, largely about places, and the "
        "models are small. The two causal models have fewer facts than the masked ones, so their counts "
        "are rougher."
    )
    sections = [
        Section(
            "The six questions", "Bars are shares of each model's facts.", ["questions", "stored", "answers"]
        ),
        Section(
            "How much, and how many neurons",
            "These are medians over facts, on held-out wordings and subjects. A count of inf means "
            "that the search didn't reach half for the median fact.",
            ["medians", "labels"],
        ),
        Section("Method and limits", [method, limits]),
    ]
    run.report("Are facts stored in the FFN weights?", findings, sections)


@ffnmem.plot.themed
def bars(tally: pd.DataFrame) -> Figure:
    figure, axes = plt.subplots(1, len(MODELS), figsize=(11, 3.2), sharey=True, layout="constrained")
    for ax, (name, rows) in zip(axes, tally.groupby("model", sort=False), strict=True):
        counts, left = rows.set_index("question").loc[list(QUESTIONS), ["yes", "unclear", "no"]], 0
        total = counts.iloc[0].sum()
        for answer, colour in zip(counts, ("C0", "0.8", "C1"), strict=True):
            width = 100 * counts[answer].to_numpy() / total
            ax.barh(list(QUESTIONS.values()), width, left=left, color=colour, label=answer.capitalize())
            left = left + width
        ax.set(title=f"{name}, {total} facts", xlim=(0, 100), xlabel="Percent of facts")
    axes[0].invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


if __name__ == "__main__":
    launch(main)
