"""When a chat model gives a wrong answer, does erasing a few neurons make it say the right one?"""

import re
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from _common import Study, launch
from _wording import spread
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

import ffnmem
from ffnmem import Fact, Model, Scale, Section
from ffnmem.plot import BLUE, GREY, ORANGE, axes, themed

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SYSTEM = "Answer in one sentence."
DATA = tomllib.loads((Path(__file__).parent / "_capitals.toml").read_text("utf-8"))
TOKENS, CONTROLS, MOST_WRONG, CONFLICTS = 18, 2, 32, 40
TESTS = ("Same question", "Other wordings", "Other questions")
NONE = "nothing"


def questions() -> list[Fact]:
    return [
        Fact(DATA["wordings"][0], city, subject=place, aliases=DATA["aliases"].get(city, ()), id=place)
        for place, city in DATA["capitals"].items()
    ]


def says_answer(text: str, fact: Fact) -> bool:
    """Whether the text names the answer, and not after its rival."""
    names = "|".join(map(re.escape, filter(None, [fact.answer, *fact.aliases, fact.against])))
    first = re.search(rf"\b(?:{names})\b", text)
    return first is not None and first[0] != fact.against


def scored(model: Model, facts: list[Fact]) -> pd.DataFrame:
    """`score` as one chunk, since replies are written fastest in large batches."""
    return ffnmem.score(model, facts)


def replies(model: Model, facts: list[Fact], *, units: pd.DataFrame | None) -> pd.DataFrame:
    """What the model writes, from the start of its reply, with the units zeroed at every position."""
    with ffnmem.applied(model, [] if units is None else Scale(units)):
        table = ffnmem.generate(model, facts, max_tokens=TOKENS)
    by_id = {fact.id: fact for fact in facts}
    return table.assign(right=[says_answer(row.after, by_id[row.fact]) for row in table.itertuples()])


def at_random(units: pd.DataFrame, column: str, count: int) -> pd.DataFrame:
    """As many units in the same layers."""
    return units.assign(**{column: np.random.default_rng(0).integers(count, size=len(units))})


def for_rival(study: Study, name: str, model: Model, facts: list[Fact], **options: object) -> pd.DataFrame:
    """The units that most raise the rival answer over the true one, best first."""
    turned = [replace(fact.with_answer(str(fact.against)), against=fact.answer) for fact in facts]
    return study.run.table(name, ffnmem.attribute, model, turned, **options)


def repair(study: Study, model: Model, wrong: list[Fact], known: list[Fact]) -> pd.DataFrame:
    """Erase the neurons behind each wrong answer, then ask again, in other words, and about other places."""
    ranked = for_rival(study, "culprits", model, wrong, top_k=20)[["fact", "layer", "neuron"]]
    choices = {
        NONE: None,
        "5 neurons": ranked.groupby("fact").head(5),
        "20 neurons": ranked,
        "20 random neurons": at_random(ranked, "neuron", model.n_neurons),
    }
    draw = np.random.default_rng(0)
    asked = [replace(fact, paraphrases=DATA["wordings"][1:]) for fact in wrong]
    asked += [
        replace(known[n], id=f"{fact.id}/{known[n].id}")
        for fact in wrong
        for n in draw.permutation(len(known))[:CONTROLS]
    ]
    owners = pd.DataFrame({"id": [f.id for f in asked], "fact": [f.id.partition("/")[0] for f in asked]})
    firsts, tables = {fact.prompts[0] for fact in wrong}, []
    for name, units in choices.items():
        if units is not None:
            units = owners.merge(units).drop(columns="fact").rename(columns={"id": "fact"})
        table = study.run.table(f"erasing_{name.replace(' ', '_')}", replies, model, asked, units=units)
        tests = np.select(
            [table["prompt"].isin(firsts), table["fact"].str.contains("/")], TESTS[::2], TESTS[1]
        )
        tables.append(table.assign(erased=name, test=tests, fact=table["fact"].str.partition("/")[0]))
    return pd.concat(tables, ignore_index=True)


def conflict(study: Study, model: Model, known: list[Fact]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Units are chosen on half of the places, and erased on the others. The false capitals differ too."""
    order = np.random.default_rng(0).permutation(len(known))[:CONFLICTS]
    choosing, held_out = (
        [
            replace(
                fact,
                prompt=DATA["context"].replace("CITY", other.answer),
                against=other.answer,
                reply="The capital of [X] is",
            )
            for fact, other in zip(half, half[1:] + half[:1], strict=True)
        ]
        for half in ([known[n] for n in order[::2]], [known[n] for n in order[1::2]])
    )
    choices: dict[str, pd.DataFrame | None] = {NONE: None}
    leading = []
    for unit, count, sizes in (("head", model.n_heads, (3, 10)), ("neuron", model.n_neurons, (20, 200))):
        scores = for_rival(
            study, f"context_{unit}s", model, choosing, method="gradient", unit=unit, top_k=400
        )
        mean = scores.groupby(["layer", unit])["score"].sum() / len(choosing)
        best = mean.sort_values(ascending=False).reset_index()
        choices |= {f"{size} {unit}s": best[:size] for size in sizes}
        choices[f"{sizes[-1]} random {unit}s"] = at_random(best[: sizes[-1]], unit, count)
        leading.append(best[:5].rename(columns={unit: "number"}).assign(unit=unit))
    tables = []
    for name, units in choices.items():
        table = study.run.table(f"conflict_{name.replace(' ', '_')}", sides, model, held_out, units=units)
        tables.append(table.assign(erased=name))
    return pd.concat(tables, ignore_index=True), pd.concat(leading)[["unit", "layer", "number", "score"]]


def sides(model: Model, facts: list[Fact], *, units: pd.DataFrame | None) -> pd.DataFrame:
    """Whether the model writes the true capital or the context's, with the units zeroed."""
    with ffnmem.applied(model, [] if units is None else Scale(units)):
        texts = ffnmem.generate(model, facts, max_tokens=6)
    pairs = list(zip(texts["after"], facts, strict=True))
    return texts.assign(
        memory=[says_answer(text, fact) for text, fact in pairs],
        context=[
            says_answer(text, replace(fact, answer=str(fact.against), aliases=(), against=fact.answer))
            for text, fact in pairs
        ],
    )


def share(table: pd.DataFrame, **keys: str) -> str:
    return spread(table.set_index(list(keys)).loc[tuple(keys.values())], ".0%")


def main(study: Study) -> None:
    run, facts = study.run, questions()[: study.pick(None, quick=6)]
    default = run.table("default_system_prompt", scored, study.model(MODEL), facts[::3])
    model = study.model(MODEL, system=SYSTEM)
    scores = run.table("scores", scored, model, facts)
    given = list(zip(facts, scores.itertuples(), strict=True))
    known = [fact for fact, row in given if row.correct]
    # "Montana is the capital of the United States" is wrong too, but names no rival capital.
    rivalled = [(fact, row) for fact, row in given if isinstance(row.against, str)]
    wrong = [
        replace(fact, against=row.against) for fact, row in rivalled if f" is {row.against}" in row.reply
    ]
    if study.quick:
        known, wrong = facts[2:], [replace(fact, against="Lima") for fact in facts[:2]]
    tested = [wrong[n] for n in sorted(np.random.default_rng(0).permutation(len(wrong))[:MOST_WRONG])]

    asked = repair(study, model, tested, known)
    repairs = run.save("repairs", ffnmem.summarise(asked, "right", ["erased", "test"]), summary=True)
    same = asked[asked["test"] == TESTS[0]].pivot(index="fact", columns="erased", values="after")
    examples = same[[NONE, "5 neurons"]].map(lambda text: re.split(r"(?<=\w\w\w\.)\s|\n", text.strip())[0])
    run.save("examples", examples.reset_index(), summary=True)
    answers, leading = conflict(study, model, known)
    long = answers.melt(["fact", "erased"], ["memory", "context"], "follows", "share")
    conflicts = run.save("conflicts", ffnmem.summarise(long, "share", ["erased", "follows"]), summary=True)
    run.save("leading_units", leading.reset_index(drop=True), summary=True)
    run.figure("erasing", bars(repairs, "test", "Replies that name the right capital"))
    run.figure("context", bars(conflicts, "follows", "Does the reply follow memory or a false context?"))

    def right(erased: str, test: int) -> str:
        return share(repairs, erased=erased, test=TESTS[test])

    def memory(erased: str) -> str:
        return share(conflicts, erased=erased, follows="memory")

    few, chance = (
        repairs.set_index(["erased", "test"]).loc[name] for name in ("5 neurons", "20 random neurons")
    )
    helps = few.loc[TESTS[0], "low"] > chance.loc[TESTS[0], "high"]
    harms = few.loc[TESTS[2], "high"] < chance.loc[TESTS[2], "low"]
    answer = ("Often, yes" if helps else "Not clearly") + (", but it spoils other answers" if harms else "")
    runners_up = (scores.set_index("fact").loc[[fact.id for fact in tested], "rank"] == 2).sum()
    findings = [
        "When a chat model gives a wrong answer, does zeroing a few neurons make it say the right one? We "
        f"took {len(tested)} capitals that SmolLM2-360M-Instruct gets wrong, and for each zeroed the neurons "
        "that most favour the wrong answer over the true one.",
        f"{answer}. With 5 neurons zeroed, the model corrects {right('5 neurons', 0)} of those answers. "
        f"With 20 random neurons zeroed, it corrects {right('20 random neurons', 0)}. Of other capitals "
        f"that it had right, the same 5 neurons leave {right('5 neurons', 2)} right. Brackets hold 95% "
        "intervals over questions.",
    ]
    reach = (
        "We also asked each question in two other wordings, which played no part in choosing the neurons. "
        f"The model is right in {right(NONE, 1)} of those at first, in {right('5 neurons', 1)} with 5 "
        f"neurons zeroed, and in {right('20 neurons', 1)} with 20. Zeroing 20 corrects "
        f"{right('20 neurons', 0)} of the original questions, and leaves {right('20 neurons', 2)} of the "
        "other capitals right."
    )
    in_context = (
        "A model can also be wrong because its prompt misleads it. We stated a false capital before asking "
        f"about {answers['fact'].nunique()} places whose capitals the model knows. It repeats the false one "
        f"for {share(conflicts, erased=NONE, follows='context')} of them.",
        f"With 10 attention heads zeroed, it gives the true capital for {memory('10 heads')}, and with 200 "
        f"neurons for {memory('200 neurons')}. As many random heads give {memory('10 random heads')}, and "
        f"random neurons {memory('200 random neurons')}. The heads and neurons were chosen on other places.",
    )
    method = (
        f"We asked {MODEL}, through its chat template, for the capitals of {len(facts)} countries, states "
        "and provinces. The questions are model-written. With its default system prompt the model refuses "
        f"{default['refused'].sum()} of a sample of {len(default)}, so we gave it the system prompt "
        f'"{SYSTEM}" It then answers {len(known)} correctly, gives a wrong name for {len(wrong)}, and '
        f"refuses {scores['refused'].sum()}. Replies of any other form are left out.",
        "Neurons are ranked by how much they raise the wrong answer over the true one, at its place in the "
        "reply. The best are zeroed at every position, and the model writes its reply anew. A reply is right "
        f"if its first {TOKENS} tokens name the capital, and not after the old wrong answer.",
        f'The misleading question is "{DATA["context"]}", where CITY is the capital of another place. The '
        'reply is started with "The capital of [X] is". Heads and neurons are ranked by activation times the '
        "gradient of the false capital's lead over the true one, averaged over half of the places. They are "
        "zeroed at every position on the other half, whose false capitals are others too.",
    )
    limits = (
        "The ranking uses the true answer, so this shows that a reply can be steered. It doesn't detect "
        f"errors, nor show that the model knew the answer. In {runners_up} of the {len(tested)} questions, "
        "the true answer was already the model's second choice. The study has one small model and one "
        "relation."
    )
    sections = [
        Section("How far does a correction reach?", reach, ["erasing", "repairs", "examples"]),
        Section("Can it be made to ignore a false context?", in_context, ["context", "conflicts"]),
        Section("Method", method, "leading_units"),
        Section("Limits", limits),
    ]
    run.report("Can a chat model's wrong answers be erased?", findings, sections)


@themed
def bars(table: pd.DataFrame, column: str, title: str) -> Axes:
    ax, names = axes(None, size=(5.6, 3.8)), list(table["erased"].unique())
    height = 0.8 / table[column].nunique()
    for n, (label, rows) in enumerate(table.groupby(column, sort=False)):
        y = rows["erased"].map(names.index) - 0.4 + height * (n + 0.5)
        colour = (BLUE, ORANGE, GREY)[n]
        ax.barh(y, rows["mean"], 0.9 * height, label=str(label).capitalize(), color=colour)
        ax.hlines(y, rows["low"], rows["high"], color="black", linewidth=0.8)
    ax.set_yticks(range(len(names)), names)
    ax.invert_yaxis()
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.set(xlim=(0, 1), xlabel="Share of replies (95% interval)", ylabel="Zeroed", title=title)
    ax.figure.legend(loc="outside lower center", ncols=3)
    return ax


if __name__ == "__main__":
    launch(main)
