"""Are facts stored in the FFN, with attention only routing to them? A test by grafting."""

from dataclasses import replace

import pandas as pd
from _common import Study, launch
from _teaching import RATE, TAUGHT_WORDINGS, invent, teach
from _wording import spread
from matplotlib.axes import Axes

import ffnmem
from ffnmem import Fact, Model, Section, summarise
from ffnmem.plot import axes, themed

SEEDS, PEOPLE, EPOCHS = 2, 25, 40
PARTS = ("ffn", "attention", "keys", "values")
MEASURES = ["correct", "new wording", "margin"]
METHOD = (
    f"distilgpt2 is taught {4 * PEOPLE} invented facts, half in English and half in Chinese: the "
    f"birthplaces and jobs of made-up people, each one of ten answers. It sees {TAUGHT_WORDINGS} wordings "
    f"of each for {EPOCHS} epochs (Adam, peak rate {RATE}, loss on the answer), with all block weights free "
    f"and the embeddings frozen. This is done {SEEDS} times with other facts, and the 95% intervals are "
    "over all the facts.",
    "In the table, original + ffn is the original with the taught model's FFN weights, and taught − ffn is "
    "the taught model with the original's. The keys (the FFN's first matrix), the values (its second) and "
    "attention are of equal size. A new wording is a fourth one, which was never taught.",
    "An answer is right if each of its tokens is the top prediction, and guessing among the ten would get "
    "a tenth. The margin is the answer's log-probability for its own subject less that for a subject with "
    "another answer, in nats. It is zero for weights that have learnt only what the answers look like.",
)
LIMITS = (
    "These facts were fine-tuned into one small model. Pretraining may store facts elsewhere, and another "
    "optimiser may share the change out differently: Adam moves every weight about equally. The parts were "
    "trained together, so a part that fails alone may hold knowledge that only the other parts can read."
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


def graft_all(study: Study, original: Model, seed: int) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, int]]:
    """Recall under each condition, the grafts of single layers, and each part's number of parameters."""
    run, facts = study.run, invent(study.pick(PEOPLE, quick=2), seed)
    lessons = {"store": run.folder / "chunks", "epochs": study.pick(EPOCHS, quick=2), "seed": seed}
    taught, tables = teach(original, facts, **lessons), []

    def note(condition: str, model: Model) -> None:
        name = f"seed{seed}-" + condition.replace(" + ", "-with-").replace(" − ", "-without-").replace(
            " ", "-"
        )
        tables.append(run.table(name, recall, model, facts, strangers_for(facts)).assign(condition=condition))

    note("original", original)
    note("taught", taught)
    for label, model, donor in (("original +", original, taught), ("taught −", taught, original)):
        for part in PARTS:
            with ffnmem.grafted(model, donor, part):
                note(f"{label} {part}", model)
    if seed == 0:
        note("only attention trained", teach(original, facts, only="attn", **lessons))
    first = [replace(fact, paraphrases=()) for fact in facts]
    layers = [
        run.table(
            f"seed{seed}-{part}-by-layer", ffnmem.graft, original, first, taught, parts=part, by_layer=True
        )
        for part in PARTS[:2]
    ]
    sizes = {part: ffnmem.graft(original, first[0], taught, parts=part)["parameters"][0] for part in PARTS}
    return pd.concat(tables), pd.concat(layers), sizes


@themed
def draw_recall(rows: pd.DataFrame) -> Axes:
    ax = axes(None, size=(6.4, 4.2))
    summary = summarise(rows, "correct", ["language", "condition"])
    for shift, (code, name) in zip((-0.19, 0.19), {"en": "English", "zh": "Chinese"}.items(), strict=True):
        own = summary[summary["language"] == code].reset_index()
        error = (own["mean"] - own["low"], own["high"] - own["mean"])
        ax.barh(own.index + shift, own["mean"], 0.38, xerr=error, label=name, error_kw={"linewidth": 0.8})
    ax.set_yticks(own.index, own["condition"])
    ax.invert_yaxis()
    ax.set(
        xlabel="Share of the facts answered rightly (95% interval)",
        title="Which weights carry the taught facts",
    )
    ax.figure.legend(loc="outside lower center", ncols=2)
    return ax


def compared(rows: pd.DataFrame, measure: str, first: str, second: str, form: str) -> str:
    """Which of two conditions is ahead, by the interval of their paired difference."""
    wide = rows.pivot(index="fact", columns="condition", values=measure).astype(float)
    gap = summarise((wide[first] - wide[second]).rename("gap").reset_index(), "gap", []).iloc[0]
    verdict = "ahead of" if gap["low"] > 0 else "behind" if gap["high"] < 0 else "level with"
    return f"{verdict} attention, {spread(gap, form)}"


def findings(rows: pd.DataFrame, summary: pd.DataFrame, sizes: dict[str, int]) -> list[str]:
    cells = summary.set_index(["condition", "measure"]).T

    def right(condition: str) -> str:
        return spread(cells[condition, "correct"], ".0%")

    def margin(condition: str) -> float:
        return cells[condition, "margin"]["mean"]

    by_language = rows.groupby(["condition", "language"])["correct"].mean()
    languages = "; ".join(
        f"{name}: {by_language['original + ffn', code]:.0%} against "
        f"{by_language['original + attention', code]:.0%}"
        for code, name in (("en", "English"), ("zh", "Chinese"))
    )
    rate = {part: 1e6 * margin(f"original + {part}") / sizes[part] for part in PARTS}
    ahead = {
        part: compared(rows, "margin", f"original + {part}", "original + attention", "+.1f") for part in PARTS
    }
    holds_some = cells["original + attention", "margin"]["low"] > cells["original", "margin"]["high"]
    accuracy = {
        part: compared(rows, "correct", f"original + {part}", "original + attention", "+.0%")
        for part in PARTS
    }
    needs_help = cells["original + ffn", "correct"]["high"] < cells["taught", "correct"]["low"]
    can_learn = cells["only attention trained", "correct"]["low"] > 0.5
    leads = ahead["ffn"].startswith("ahead")
    return [
        f"The grafts {'support' if leads else 'do not support'} the claim that the FFN carries more of a "
        f"new fact than attention in all ({rate['ffn'] / rate['attention']:.2f} times as much per "
        f"parameter), and they {'contradict' if holds_some else 'leave open'} the claim that it alone "
        "stores facts.",
        f"The taught model answers {right('taught')} of the invented facts, and the original "
        f"{right('original')}. Grafted into the original, the FFN weights alone give "
        f"{right('original + ffn')} and the attention weights alone {right('original + attention')} "
        f"({languages}). In reverse, the taught model keeps {right('taught − ffn')} with the original's FFN "
        f"and {right('taught − attention')} with its attention.",
        f"In all, by margin in nats, the FFN is {ahead['ffn']}. It has "
        f"{sizes['ffn'] / sizes['attention']:.1f} times the parameters, and gives {rate['ffn']:.2f} nats "
        f"per million against {rate['attention']:.2f}. At equal size and by margin, its keys are "
        f"{ahead['keys']}, and its values {ahead['values']}. By right answers, its keys are "
        f"{accuracy['keys']}, and its values {accuracy['values']}.",
        f"Attention's graft {'holds' if holds_some else 'shows no'} knowledge of its own, with "
        f"{margin('original + attention') / margin('taught'):.0%} of the taught margin. The FFN's graft "
        f"{'falls short of' if needs_help else 'matches'} the taught model's accuracy, with "
        f"{margin('original + ffn') / margin('taught'):.0%} of its margin. With every FFN frozen, attention "
        f"{'can' if can_learn else 'does not'} learn the facts: {right('only attention trained')} are right.",
    ]


def main(study: Study) -> None:
    run, original = study.run, study.model("distilbert/distilgpt2")
    recalls, layers, sizes = zip(
        *(graft_all(study, original, s) for s in range(study.pick(SEEDS, quick=1))), strict=True
    )
    rows = pd.concat(recalls, ignore_index=True)
    long = rows.melt(["condition", "fact"], MEASURES, "measure").astype({"value": float})
    summary = summarise(long, "value", ["condition", "measure"])
    run.save("grafts", summary, summary=True)
    run.figure("recall", draw_recall(rows))
    run.figure("layers", ffnmem.plot.graft_curve, pd.concat(layers, ignore_index=True))
    layer_text = "Unlike the margin, this gain includes learning what the answers look like."
    sections = [
        Section("Grafting taught facts", METHOD, ["recall", "grafts"]),
        Section("One layer at a time", layer_text, ["layers"]),
        Section("Limits", LIMITS),
    ]
    run.report("FFN or attention?", findings(rows, summary, sizes[0]), sections)


if __name__ == "__main__":
    launch(main)
