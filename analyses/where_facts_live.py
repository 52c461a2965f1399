"""Are facts stored in the FFN weights? The verdict's questions, on four models."""

import matplotlib.pyplot as plt
import pandas as pd
from _common import Study, launch
from _known import MODELS, known, ravel_cities
from matplotlib.figure import Figure

import ffnmem
from ffnmem import Section, Verdict
from ffnmem.plot import BLUE, ORANGE

# The larger models take up to two minutes a fact on one core.
FACTS = {"bert-base-chinese": 60, "bert-base-cased": 40, "gpt2-medium": 20, "SmolLM2-360M": 12}
# One fact in this many is tested again with another seed.
REPEATED = 4
CITIES = 40
QUESTIONS = {
    "known": "Known",
    "in_ffn": "In the subject's FFNs",
    "beyond_name": "More than the name",
    "few_neurons": "In few neurons",
    "own_neurons": "In its own neurons",
    "routed": "Routed by few heads",
}
PARTS = {"ffn": "the FFNs", "later_ffn": "the FFNs after the first", "attention": "attention"}
OWNERS = {
    "fact-specific": "it harms nothing else, so the neurons are the fact's own",
    "subject": "it harms the subject's other facts too",
    "relation": "it harms the same question about other subjects too",
    "answer": "it harms other prompts with the same answer too",
    "not localised": "it erases less than half of the fact, or harms unrelated prompts",
    "undecided": "the tests could not decide",
    "unknown to the model": "the model turned out not to know the fact",
}
TESTS = (
    "The figure's rows ask whether the model knows the fact; whether the FFNs at the subject carry it; "
    "whether they hold more than the subject's name; whether a few neurons carry it; whether the neurons "
    "that erase it are its own; and whether a few heads take it to the answer. The first three decide the "
    "verdict. A fact is partly shown if it passes only the first two. All facts passed a check that the "
    "model knows them, but the first test is stricter, and also needs a probability of at least 0.001."
)
METHOD = (
    "Each model was asked about a sample of the bundled facts, which are model-written. Those that it "
    "knows and can't copy from the prompt went through ffnmem.verify, with 19 random sets of neurons as a "
    "baseline. On the English models, up to a quarter of the facts are the country, language or continent "
    "of a city from RAVEL (Huang et al. 2024), asked in the bundled wordings. All bundled facts and "
    f"{CITIES} such cities are the controls. Subjects on which the searches were tuned are left out. After "
    "seeing these facts' intervals, we gave the test of more than the name more held-out prompts and two "
    "more ways of asking for a name. The manual gives each test's rule, in docs/verdict.md."
)
LIMITS = (
    "An unclear answer mostly means that a search fell short or that an interval spans its threshold, and "
    "is no evidence against storage. The facts are well-known ones, largely about places, and the models "
    "are small. The two causal models have few facts, so their counts are rough."
)


def verdicts_on(study: Study, name: str) -> tuple[Verdict, Verdict]:
    """The verdict on a model's facts, and on some of them again with another seed."""
    source, language = MODELS[name]
    model, count = study.model(source), study.pick(FACTS[name], quick=2)
    bundled = study.facts("bundled", language=language)
    cities = ravel_cities(study, bundled, CITIES) if language == "en" else []
    controls = [*bundled, *cities]
    facts = known(study, f"{name}_cities", model, cities, controls, count // 4) if cities else []
    facts += known(study, f"{name}_known", model, bundled, controls, count - len(facts))
    facts.sort(key=lambda fact: fact.relation)
    options = {"controls": controls, "samples": 19, "baselines": False}
    return (
        study.run.table(name, ffnmem.verify, model, facts, **options),
        study.run.table(f"{name}_again", ffnmem.verify, model, facts[::REPEATED], seed=1, **options),
    )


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
        shares.assign(
            measure="Share of the " + shares["readout"] + " in " + shares["part"].map(PARTS),
            value=shares["share"],
        ),
        curves.query("k == 200 and curve == 'transplant'").assign(
            measure=lambda rows: "Share carried by 200 " + rows["choice"] + " neurons",
            value=lambda rows: rows["share"],
        ),
        answers.query("question == 'beyond_name'").assign(measure="Sparing the name: answer moved"),
        labels.assign(measure="Sparing the name: name kept", value=labels["name_kept"]),
        labels.assign(measure="Neurons that carry half", value=labels["carry_50"]),
        labels.assign(measure="Neurons that erase half", value=labels["erase_50"]),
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


def other_seed(study: Study, verdicts: dict[str, Verdict], again: dict[str, Verdict]) -> Section:
    """How often another seed changes the verdict, and each test's answer."""

    def paired(member: str, *keys: str) -> pd.DataFrame:
        first, second = (stacked(own, member) for own in (verdicts, again))
        return first.merge(second, on=["model", "fact", *keys], suffixes=("", "_again"))

    stored, answers = paired("stored"), paired("answers", "question")
    same = answers["answer"] == answers["answer_again"]
    decided = (answers[["answer", "answer_again"]] != "unclear").all(axis=1)
    changes = pd.DataFrame(
        {"Same answer": same, "To or from unclear": ~same & ~decided, "Between yes and no": ~same & decided}
    )
    table = changes.groupby(answers["question"].map(QUESTIONS).rename("Test"), sort=False).sum()
    study.run.save("seeds", table.reset_index(), summary=True)
    moves = stored.query("stored != stored_again").value_counts(["stored", "stored_again"])
    listed = ", ".join(f"{count} from {first} to {second}" for (first, second), count in moves.items())
    labels = paired("labels").query("label != 'undecided' and label_again != 'undecided'")
    owners = (
        f"Both seeds decided whose neurons erase the fact for {len(labels)} of them, and they agreed on "
        f"{(labels['label'] == labels['label_again']).sum()}."
    )
    text = (
        "The seed chooses the controls, and which wordings and subjects are held out. We tested "
        f"{len(stored)} of the facts again with another seed, and {len(stored) - moves.sum()} got the same "
        "verdict."
        + f" The others moved: {listed}."
        * bool(listed)
        + " So the verdict on one fact is less certain than the counts over many. The table counts the "
        "repeated facts for each test."
    )
    return Section("Does the answer depend on the seed?", [text, owners], "seeds")


def main(study: Study) -> None:
    run, verdicts, again = study.run, {}, {}
    for name in MODELS:
        verdicts[name], again[name] = verdicts_on(study, name)
        run.forget(name, f"{name}_again")  # Their rows hold RAVEL's cities, and are too many to read.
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
    most = "Mostly, yes" if whole["yes"].sum() > total / 2 else "Not clearly"
    findings = [
        'When a model knows a fact such as "The capital of France is Paris", is that fact stored in its FFN '
        f"weights? We put {total} facts that {len(MODELS)} models know through six tests. The main one swaps "
        "the FFNs' outputs at the subject, France, with those of another subject, such as Germany.",
        f"{most}. For {yes['in_ffn']} of the {total} facts, that swap moves over half of the margin between "
        f"the two subjects' answers, in log-probability. The full verdict is yes for {whole['yes'].sum()} "
        "facts. For those, some neurons also move the answer without changing which subject the model thinks "
        f"it has read, so they hold more than a name. {whole['no'].sum() or 'No'} facts get a no, and the "
        "tests leave the rest open.",
    ]
    few = (
        f"For {yes['few_neurons']} facts, at most 0.5% of the model's neurons carry half of the answer into "
        f"another subject's prompt. For {yes['routed']}, freezing at most 12 attention heads stops over half "
        "of that. The table has medians over facts, on wordings and subjects that chose no neurons. A share "
        "above 1 means that the answer became likelier than it is in its own prompt."
    )
    counts, shared = labels["label"].value_counts(), tally.groupby("question")["no"].sum()["own_neurons"]
    owners = [
        "We searched for neurons whose removal erases the fact and spares related ones, and then checked "
        f"what else their removal harms. For {shared} facts it surely harms some related facts too. The "
        "counts below say which kind of fact is harmed, which is harder to decide.",
        " ".join(f"For {count} of the facts, {OWNERS[str(label)]}." for label, count in counts.items()),
    ]
    sections = [
        Section("The six tests", TESTS, ["questions", "stored", "answers"]),
        Section("How many neurons does it take?", few, "medians"),
        Section("Does a fact have neurons of its own?", owners, "labels"),
        other_seed(study, verdicts, again),
        Section("Method", METHOD),
        Section("Limits", LIMITS),
    ]
    run.report("Are facts stored in the FFN weights?", findings, sections)


@ffnmem.plot.themed
def bars(tally: pd.DataFrame) -> Figure:
    figure, axes = plt.subplots(2, 2, figsize=(6.6, 4.6), sharex=True, sharey=True, layout="constrained")
    for ax, (name, rows) in zip(axes.flat, tally.groupby("model", sort=False), strict=True):
        counts, left = rows.set_index("question").loc[list(QUESTIONS), ["yes", "unclear", "no"]], 0
        total = counts.iloc[0].sum()
        for answer, colour in zip(counts, (BLUE, "0.8", ORANGE), strict=True):
            width = 100 * counts[answer].to_numpy() / total
            ax.barh(list(QUESTIONS.values()), width, left=left, color=colour, label=answer.capitalize())
            left = left + width
        ax.set(title=f"{name}, {total} facts", xlim=(0, 100), xlabel="Percent of facts")
        ax.label_outer()
    axes[0, 0].invert_yaxis()
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


if __name__ == "__main__":
    launch(main)
