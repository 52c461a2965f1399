"""The words and summary tables of the editing study. Every number and verdict comes from its results."""

from typing import Any

import pandas as pd
from _wording import spread

import ffnmem
from _editing.inputs import CORPUS_TOKENS
from ffnmem import Section

Found = dict[str, Any]

LEAST_EFFICACY, LEAST_PARAPHRASE, MOST_NEIGHBORHOOD_LOSS, LEAST_SCORE, LEAST_KEPT = 98, 88, 6, 87, 96
MEASURES = {
    "efficacy_generated": "Edited prompts that generate the new answer",
    "paraphrase_generated": "Paraphrases that generate it",
    "spillover": "Neighbours that generate it",
    "neighborhood_generated": "Neighbours that generate their own answer",
    "portability": "Portability questions answered",
    "reversed": "Reversed questions answered",
    "multi_hop": "Multi-hop questions answered",
    "efficacy": "Efficacy (teacher-forced)",
    "paraphrase": "Paraphrase (teacher-forced)",
    "neighborhood": "Neighbourhood (teacher-forced)",
    "score": "Score (teacher-forced)",
    "loss": "Loss on held-out text (nats per token)",
}
KINDS = {"rewrite": "Edited prompt", "paraphrase": "Paraphrases", "neighbor": "Neighbours"}


def span(value: float, low: float, high: float, digits: int = 1) -> str:
    return spread({"mean": value, "low": low, "high": high}, f".{digits}f")


def after(summary: pd.DataFrame, measure: str, digits: int = 1) -> str:
    return span(*summary.set_index("measure").loc[measure, ["after", "low", "high"]], digits)


def value(summary: pd.DataFrame, measure: str, column: str = "after") -> float:
    return summary.set_index("measure").loc[measure, column]


def shown(summary: pd.DataFrame, measures: Any = MEASURES) -> pd.DataFrame:
    """An evaluation's main measures, in words."""
    rows = [
        (
            MEASURES[name],
            f"{value(summary, name, 'before'):.{digits}f}",
            after(summary, name, digits),
            value(summary, name, "n"),
        )
        for name in measures
        for digits in [2 if name == "loss" else 1]
        if name in set(summary.loc[summary["n"] > 0, "measure"])
    ]
    return pd.DataFrame(rows, columns=["measure", "before", "after", "n"])


def meets(condition: bool) -> str:
    return "meets" if condition else "misses"


def opening(run: ffnmem.Run, found: Found) -> tuple[list[str], Section]:
    many, curve, stacking = found["many"], found["curve"], found["stacking"]
    ways = {"Earlier keys preserved": curve, "Plain stacking": stacking}
    curves = pd.concat(ways, names=["method"]).reset_index("method").reset_index(drop=True)
    title = "CounterFact edits of gpt2-medium that hold, with 95% intervals"
    run.figure("retention", ffnmem.plot.edit_retention, curves, hue="method", title=title)
    lasting, change = value(many, "efficacy_generated") >= 90, found["neighborhood_change"]
    end = stacking.iloc[-1]
    same = curve.iloc[(curve["edits"] - end["edits"]).abs().argmin()]
    findings = [
        "Can many facts be written into the FFN weights, one batch after another, so that the model says "
        "them and keeps its other answers?",
        f"{'Yes, at some cost to other facts' if lasting else 'No'}. After {value(many, 'efficacy', 'n')} "
        "CounterFact rewrites, gpt2-medium generates the new answer for "
        f"{after(many, 'efficacy_generated')} percent of the edited prompts and "
        f"{after(many, 'paraphrase_generated')} percent of unseen paraphrases. Prompts about other subjects "
        f"get their own answer {after(many, 'neighborhood_generated')} percent of the time, against "
        f"{value(many, 'neighborhood_generated', 'before'):.1f} before. How often they prefer it to the "
        f"edited answer changes by {span(*change)} percentage points. Brackets hold 95% intervals.",
    ]
    text = (
        f"After {end['edits']:.0f} edits, {span(*same[['mean', 'low', 'high']])} percent hold when each "
        f"batch preserves the earlier keys, and {span(*end[['mean', 'low', 'high']])} percent under plain "
        "stacking, which stops there. An edit holds if its new answer is the top one on its own prompt."
    )
    return findings, Section("Edits in sequence", text, "retention")


def many_edits(run: ffnmem.Run, found: Found) -> Section:
    many, layers, change = found["many"], found["layers"], found["neighborhood_change"][0]
    run.save("after_all_batches", shown(many), summary=True)
    text = (
        f"MEMIT writes to layers {layers[0]} to {layers[-1]}, in batches of {found['batch_size']}. Efficacy "
        f"{meets(value(many, 'efficacy') >= LEAST_EFFICACY)} our target of {LEAST_EFFICACY}, paraphrase "
        f"{meets(value(many, 'paraphrase') >= LEAST_PARAPHRASE)} that of {LEAST_PARAPHRASE}, and the "
        f"neighbourhood {meets(change >= -MOST_NEIGHBORHOOD_LOSS)} that of losing at most "
        f"{MOST_NEIGHBORHOOD_LOSS} points. These three only ask that the wanted answer beats its rival, so "
        "they read higher than what the model says."
    )
    return Section("What the model says after the last batch", text, "after_all_batches")


def few_edits(run: ffnmem.Run, found: Found) -> Section:
    fifty, rome = found["fifty"], found["rome"]
    count, share = value(fifty, "efficacy", "n"), value(fifty, "efficacy_generated")
    tables = {"gpt2, in sequence": shown(fifty), "gpt2-medium, each alone": shown(rome)}
    cells = {name: (t["before"] + " → " + t["after"]).set_axis(t["measure"]) for name, t in tables.items()}
    run.save("one_at_a_time", pd.DataFrame(cells).reset_index(), summary=True)
    text = [
        f"With ROME and every default, {count} edits of gpt2 made one after another leave "
        f"{share * count / 100:.0f} as the generated answer, which {meets(share >= LEAST_KEPT - 1e-9)} our "
        f"target of {LEAST_KEPT}%. The loss on held-out text goes from {value(fifty, 'loss', 'before'):.2f} "
        f"to {value(fifty, 'loss'):.2f} nats per token.",
        f"Made each on its own in gpt2-medium, the first {value(rome, 'efficacy', 'n')} rewrites score "
        f"{after(rome, 'score')}, which {meets(value(rome, 'score') >= LEAST_SCORE)} our target of "
        f"{LEAST_SCORE}. ROME's paper has 87.4. Cells show before → after.",
    ]
    return Section("One edit at a time", text, "one_at_a_time")


def spillover(run: ffnmem.Run, found: Found) -> Section:
    def counts(table: pd.DataFrame) -> str:
        total = table.sum(numeric_only=True)
        return (
            f"{total['took']} of {len(table)} edits take. {total['moved to the new answer']} of "
            f"{total['neighbours']} neighbours move to the new answer, and {total['still right']} of the "
            f"{total['right before']} that were right still are."
        )

    both = pd.concat([found["chinese"], found["chat"]], ignore_index=True)
    table = both[["edit", "generated"]].assign(
        **{
            f"{name}": both[part].astype(str) + " of " + both[whole].astype(str)
            for name, part, whole in [
                ("unseen wordings with the new answer", "wordings with the new answer", "wordings"),
                ("neighbours moved to it", "moved to the new answer", "neighbours"),
                ("right neighbours kept", "still right", "right before"),
            ]
        }
    )
    run.save("spillover", table, summary=True)
    text = [
        "Each edit gives a country a new capital, with ROME's defaults. On bert-base-chinese the "
        "neighbours share an ending with the country, and the corpus is the package's few pages. "
        f"{counts(found['chinese'])}",
        f"SmolLM2-135M-Instruct is asked in chat, about countries nearby. {counts(found['chat'])}",
        "The edit is not told these neighbours, but some of them are among the controls or look-alikes "
        "that it spares.",
    ]
    return Section("Does an edit spill over to similar subjects?", text, "spillover")


def consequences(run: ffnmem.Run, found: Found) -> Section:
    measures = ["efficacy_generated", "paraphrase_generated", "portability", "reversed", "multi_hop"]
    tables = {name: shown(own, measures) for name, own in found["consequences"].groupby("set", sort=False)}
    run.save(
        "consequences",
        pd.concat(tables, names=["set"]).reset_index("set").reset_index(drop=True),
        summary=True,
    )
    text = (
        "MEMIT edits gpt2 for each rewrite in a sample of KnowEdit's zsRE part, and for each case of four "
        "rewrites in a sample of MQuAKE-hard. KnowEdit's prompts are questions, which are put as “Q: … "
        "A:”. gpt2 is poor at answering those, and an edit takes less often on them than on statements. A "
        "consequence can follow only from an edit that took. n counts rewrites, and for multi-hop "
        "questions cases."
    )
    return Section("Does the model draw the consequences?", text, "consequences")


def circuit_layers(run: ffnmem.Run, found: Found) -> Section:
    choices, layers = found["choices"], found["circuit_layers"]
    cells = choices.assign(cell=[span(*row) for row in choices[["mean", "low", "high"]].to_numpy()])
    table = cells.pivot(index="kind", columns="edited in", values="cell").reindex(list(KINDS)).rename(KINDS)
    run.save(
        "circuit_layers",
        table.rename_axis(index="percent with the new answer", columns=None).reset_index(),
        summary=True,
    )
    gain = choices.set_index(["kind", "edited in"]).loc["paraphrase", "difference"]
    answer = "Yes" if gain["low"] > 0 else "No, it works less well" if gain["high"] < 0 else "Not measurably"
    text = (
        f"{answer}, judging by paraphrases. We took {len(layers)} bundled facts that gpt2 knows. A fact's "
        "circuit layer is the median layer of the 20 subject neurons that carry it into other subjects' "
        f"prompts, and runs from {layers[0]} to {layers[-1]}. It is layer 0 for {layers.count(0)} facts. "
        f"ROME, with five prefixes, edits each fact there and in the default layer, {found['default']}."
    )
    return Section("Does an edit work better where the fact's circuit lies?", text, "circuit_layers")


METHOD = [
    "The rewrites are a sample of 500 from CounterFact, in the file's order, whether or not the model "
    f"knows the old answer. For gpt2-medium the second moment comes from {CORPUS_TOKENS:,} tokens of "
    "WikiText-2, and gpt2 samples its own text. The loss is measured on other paragraphs of WikiText-2. "
    "Generation is greedy, and a statement must go on with the answer at once. Intervals are bootstrapped "
    "over rewrites. Plain stacking has the same targets, and each of its batches makes up for what the "
    "earlier updates do to its own keys, but it ignores the earlier keys. docs/editing.md defines the "
    "methods and measures.",
    "MEMIT's layers and regularisation were chosen on gpt2-medium with rewrites that we made from ParaRel, "
    "without CounterFact's subjects. The look-alikes were chosen on such rewrites and on the capitals of "
    "哥伦比亚, 巴基斯坦, 爱尔兰, 英国 and 罗马尼亚, "
    "with some of the same neighbours as here. The rules for chat were tried "
    "on Sweden and Japan. The second try for a fact that doesn't take was added after we saw such failures "
    "among the first 150 of these CounterFact rewrites. Its one setting was not tuned.",
    "CounterFact is by Meng et al. (2022), KnowEdit by Zhang et al. (2024), MQuAKE by Zhong et al. (2023), "
    "ParaRel by Elazar et al. (2021) and WikiText-2 by Merity et al. (2016). The capitals are "
    "model-written.",
]
LIMITS = (
    "The models are small, and each result is from one seed and one order of the rewrites. The samples of "
    "KnowEdit, MQuAKE, capitals and circuits are small. An edit also changes its subject's other facts, "
    "which is not measured here."
)


def write_report(run: ffnmem.Run, found: Found) -> None:
    findings, first = opening(run, found)
    evidence = [part(run, found) for part in (many_edits, few_edits, spillover, consequences, circuit_layers)]
    sections = [first, *evidence, Section("Method", METHOD), Section("Limits", LIMITS)]
    run.report("Rewriting facts in the FFN weights", findings, sections)
