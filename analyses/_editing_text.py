"""The words and summary tables of the editing study. Every number and verdict comes from its results."""

from typing import Any

import pandas as pd

import ffnmem
from ffnmem import Section

TARGET_SCORE, TARGET_KEPT = 85, 0.9
COLUMNS = {
    "score": "score",
    "efficacy": "efficacy",
    "paraphrase": "paraphrase",
    "neighborhood": "neighbourhood",
    "efficacy_top": "new answer on top",
    "paraphrase_top": "on top in paraphrases",
    "neighborhood_changed": "neighbours' top changed",
}


def span(value: float, low: float, high: float, digits: int = 1) -> str:
    known = pd.notna(low) and low < high
    return f"{value:.{digits}f}" + (f" ({low:.{digits}f} to {high:.{digits}f})" if known else "")


def wide(table: pd.DataFrame, by: str) -> pd.DataFrame:
    """Stacked summaries as one row each, with intervals."""
    rows = {}
    for label, group in table.groupby(by, sort=False):
        own = group.set_index("measure")
        cells = {
            title: span(*own.loc[measure, ["after", "low", "high"]]) if measure in own.index else ""
            for measure, title in COLUMNS.items()
        }
        rise = f"{own['after']['loss'] - own['before']['loss']:+.3f}" if "loss" in own.index else ""
        rows[str(label)] = cells | {"loss change": rise}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(by.replace("_", " "))


def values(table: pd.DataFrame, by: str, measure: str, column: str = "after") -> pd.Series:
    return table[table["measure"] == measure].set_index(by)[column]


def methods(run: ffnmem.Run, found: dict[str, Any]) -> tuple[str, Section]:
    table, layers = found["methods"], found["layers"]
    rome = table[table["method"] == "ROME"]
    unedited = rome[rome["measure"] != "loss"].assign(method="Unedited", after=rome["before"], low=None)
    shown = run.save("scores", wide(pd.concat([unedited, table]), "method"), summary=True)
    score, count = values(table, "method", "score"), int(rome["n"].iloc[0])
    finding = (
        f"ROME scores {shown['score']['ROME']} on {count} CounterFact rewrites of gpt2-medium, which "
        f"{'meets' if score['ROME'] >= TARGET_SCORE else 'misses'} the target of {TARGET_SCORE}; the paper "
        f"has {score['ROME (paper)']}. MEMIT scores {shown['score']['MEMIT']}. Optimising the values of at "
        f"most 20 located neurons scores {shown['score']['Neurons']}."
    )
    text = [
        f"The file's first {count} rewrites, each as an edit of its own, whether or not the model knows the "
        "old answer, as in the paper. Efficacy, paraphrase and neighbourhood are the percent of prompts on "
        "which the wanted answer beats the other in mean log-probability per token, and the score is their "
        "harmonic mean. The other columns ask more: that the answer is the top one. Brackets hold 95% "
        "bootstrap intervals over rewrites. The loss is in nats per token, on four short held-out passages "
        "of WikiText-2.",
        f"ROME writes to layer {layers[-1]} and MEMIT to layers {layers[0]} to {layers[-1]}. Unlike the "
        "paper's, the second moment comes from 30,000 tokens of WikiText-2, the prefixes are cut from that "
        "text, and look-alike subjects are spared. Neurons are located from the edited prompt alone, with "
        f"the other facts as controls: {found['located']:.1f} a fact on average.",
    ]
    return finding, Section("Three methods on gpt2-medium", text, ["methods", "scores"])


def many(run: ffnmem.Run, found: dict[str, Any]) -> tuple[str, Section]:
    table = found["many"]
    shown = run.save("many_at_once", wide(table, "facts_at_once"), summary=True)
    sizes, tower = shown.index, found["tower"]
    finding = (
        f"With {', '.join(sizes)} facts at once, MEMIT on gpt2 scores {', '.join(shown['score'][sizes])}. "
        f"The loss on ordinary text changes by {', '.join(shown['loss change'][sizes])} nats per token."
    )
    text = [
        "From here on gpt2 is edited with no corpus, so the second moment comes from text that it samples. "
        f"Every size is scored on the file's first {found['shared']} rewrites. Of all {sizes[-1]} made at "
        f"once, {found['failed']} didn't take.",
        f"An example, with ROME. Before: “{tower['before']}” After: “{tower['after']}”",
    ]
    return finding, Section("Many facts at once", text, ["many", "many_at_once"])


def layers(run: ffnmem.Run, found: dict[str, Any]) -> tuple[str, Section]:
    table, traced = found["by_layer"], found["traced"].set_index("layer")
    shown = wide(table, "layer")
    shown.insert(
        0, "traced effect (nats)", [span(*row, 2) for row in traced[["mean", "low", "high"]].to_numpy()]
    )
    run.save("by_layer", shown, summary=True)
    choices = found["choices"].set_index("edited_in")[["mean", "low", "high"]]
    said = {name: span(*row, 2) for name, row in choices.iterrows()}
    _, low, high = choices.loc["difference"]
    verdict = "better than" if low > 0 else "worse than" if high < 0 else "not measurably different from"
    count, best = int(traced["n"].max()), values(table, "layer", "score").fillna(0).idxmax()
    finding = (
        f"Editing each fact where tracing finds it is {verdict} always editing layer {found['default']}: "
        f"the new answer's probability on paraphrases is {said['traced layer']} against "
        f"{said['default layer']}, a difference of {said['difference']}. The traced layer is the best one "
        f"to edit for {found['agree']} of {count} facts; by chance it would be for "
        f"{count / len(traced):.0f}."
    )
    text = (
        f"gpt2 puts the old answer first for {found['known']} of {found['of']} rewrites, and these are the "
        f"first {count} of them. A fact's traced layer is the one of those edited where restoring the FFN "
        "at the subject's last token, in a window of 3 layers, regains most log-probability (5 noise "
        f"samples). The mean probability regained is {found['regained']:.3f} at most, too little to rank "
        "layers by. ROME has 4 prefixes here. On average the traced effect peaks in layer "
        f"{traced['mean'].idxmax()}, and the score in layer {best}."
    )
    return finding, Section("Is the traced layer the best one to edit?", text, ["layers", "by_layer"])


def few(run: ffnmem.Run, found: dict[str, Any]) -> tuple[str, Section]:
    table = found["few"]
    shown = run.save("few_neurons", wide(pd.concat([table, found["swap"]]), "neurons"), summary=True)

    def listed(measure: str) -> str:
        return ", ".join(f"{value:.0f}%" for value in values(table, "neurons", measure))

    finding = (
        f"Optimising the values of at most {', '.join(shown.index[:-1])} located neurons of gpt2 puts the "
        f"new answer on top for {listed('efficacy_top')} of edited prompts and {listed('paraphrase_top')} "
        f"of paraphrases, and changes the top answer of {listed('neighborhood_changed')} of neighbours. Dai "
        "et al.'s embedding swap in the largest set puts it on top for "
        f"{values(found['swap'], 'neurons', 'efficacy_top').item():.0f}%."
    )
    text = "The known facts of the last section. A value acts wherever its neuron fires, in any text."
    return finding, Section("How few neurons rewrite a fact?", text, ["few", "few_neurons"])


def chinese(run: ffnmem.Run, found: dict[str, Any]) -> tuple[str, Section]:
    shown = run.save("chinese_edit", found["chinese"], summary=True)
    default, short, plain = (row for _, row in shown.iterrows())
    kept = (found["groups"]["other capitals"]["rank_after"] == 1).mean()
    finding = (
        "After 法国的首都是 → 伦敦 on bert-base-chinese, 伦敦 is the top answer on "
        f"{default['unseen wordings']} unseen wordings. {default['other capitals']} other known capitals "
        f"keep theirs, which {'meets' if kept >= TARGET_KEPT else 'misses'} the target of "
        f"{TARGET_KEPT:.0%}. Without sparing look-alike subjects, {plain['other capitals']} do. With only "
        f"the package's few pages as the corpus in place of CMRC 2018, {short['other capitals']} do."
    )
    text = [
        f"ROME in layer {found['layer']}. CMRC 2018 gives 20,000 tokens. The table counts the prompts whose "
        "wanted answer is on top after the edit. A capital of the bundled set is known if it is the top "
        "answer on the first wording; its other wordings count where they were right before.",
        "The key of 法国 is taken at 国, which 德国 and 泰国 share. So the edit spares look-alikes: the "
        "subject with 法 replaced by the characters whose embeddings are nearest. They are chosen without "
        "the list of capitals, but some of them are its countries, in the first wording. The other "
        "wordings are unseen.",
    ]
    return finding, Section("A Chinese edit", text, ["chinese", "chinese_edit"])


def sections(run: ffnmem.Run, found: dict[str, Any]) -> tuple[list[str], list[Section]]:
    findings, parts = zip(*(part(run, found) for part in (methods, many, layers, few, chinese)), strict=True)
    text = [
        "No layer or other setting was tuned on a rewrite that is reported here. The causal models' layers "
        "and the optimiser's settings are the papers', restated as shares of depth and scale. MEMIT's "
        "caution and steps and the rule for look-alikes were chosen on gpt2 with the file's last "
        f"{found['development']} rewrites. The masked models' layer was chosen on bert-base-chinese by "
        "rewriting the capitals of 德国, 英国, 泰国 and 中国, in the same wordings and with the same "
        "neighbours, but not France's.",
        "One rule of ROME came from these rewrites: when the mean key misses the edited prompt, that "
        "prompt gets a key of its own. It has no setting, and it acts only on edits that would otherwise "
        "not take.",
        "CounterFact is by Meng et al. (2022), WikiText-2 by Merity et al. (2016) and CMRC 2018 by Cui et "
        "al. (2019). The Chinese facts are the package's own, and model-written.",
    ]
    return list(findings), [*parts, Section("Defaults and data", text)]
