"""Rewrite facts in the FFN's weights: ROME, MEMIT and the neuron edit on CounterFact, and in Chinese."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from _common import Study, launch
from _editing_text import sections

import ffnmem
from ffnmem import Evaluation, Fact, Rewrite, default_layers, summarise

PAPER = {
    "Unedited (paper)": {"score": 33.4, "efficacy": 25.0, "paraphrase": 27.4, "neighborhood": 74.9},
    "ROME (paper)": {"score": 87.4, "efficacy": 100.0, "paraphrase": 96.4, "neighborhood": 71.8},
}
# The defaults were chosen on the file's last rewrites, so no result uses them.
DEVELOPMENT = 16
TOP = ("efficacy_top", "paraphrase_top", "neighborhood_changed")
TOWER = Rewrite(Fact("[X] is located in the city of", "Paris", subject="The Eiffel Tower"), "Rome")


def counterfact(study: Study) -> list[Rewrite]:
    if study.quick:
        facts = study.facts(language="en", relations="capital", limit=4)
        return [Rewrite(fact, "Oslo Rome", neighbors=["The Louvre is in"]) for fact in facts]
    return ffnmem.load_rewrites(study.data("counterfact/counterfact_500.json"))[:-DEVELOPMENT]


def one_wording(fact: Fact) -> Fact:
    return replace(fact, paraphrases=(), id=str(fact.id))


@ffnmem.splits()
def in_blocks(model: ffnmem.Model, blocks: list[list], **options: Any) -> Evaluation:
    return ffnmem.try_edits(model, [item for block in blocks for item in block], **options)


def tried(study: Study, name: str, model: ffnmem.Model, items: list, **options: Any) -> Evaluation:
    """`try_edits` in chunks of at least a dozen edits: those with few prompts each are quicker together."""
    blocks = [items[start : start + 12] for start in range(0, len(items), 12)]
    return study.run.table(name, in_blocks, model, blocks, **options)


def stacked(results: dict[Any, Evaluation], by: str) -> pd.DataFrame:
    summaries = {label: result.summary for label, result in results.items()}
    return pd.concat(summaries, names=[by]).reset_index(by).reset_index(drop=True)


def compare_methods(study: Study, rewrites: list[Rewrite], text: list[str], options: dict) -> dict[str, Any]:
    model, run = study.model("openai-community/gpt2-medium"), study.run
    rewrites = rewrites[: study.pick(40, quick=2)]
    options = options | {"corpus": text[:600], "corpus_tokens": 30_000}
    located = run.table("located", ffnmem.locate, model, [one_wording(r.fact) for r in rewrites], k=20)
    results = {
        "ROME": run.table("rome", ffnmem.try_edits, model, rewrites, method="rome", **options),
        "MEMIT": tried(study, "memit", model, rewrites, method="memit", **options),
        "Neurons": tried(study, "neurons", model, rewrites, method="neurons", neurons=located, **options),
    }
    paper = pd.DataFrame(PAPER).melt(var_name="method", value_name="after", ignore_index=False)
    table = pd.concat([stacked(results, "method"), paper.reset_index(names="measure")], ignore_index=True)
    drawn = table[table["method"] != "Unedited (paper)"]
    title = f"{len(rewrites)} CounterFact rewrites of gpt2-medium, with 95% intervals"
    run.figure("methods", ffnmem.plot.edit_scores, drawn, by="method", title=title)
    layers = default_layers(model, several=True)
    return {"methods": table, "layers": layers, "located": len(located) / len(rewrites)}


def many_at_once(study: Study, model: ffnmem.Model, rewrites: list[Rewrite], options: dict) -> dict[str, Any]:
    """Each size is scored on the same rewrites."""
    sizes, shared = study.pick(((1, 10, 100), 20), quick=((1, 2), 2))
    ids, results = [rewrite.fact.id for rewrite in rewrites[:shared]], {}
    rewrites = rewrites[:shared] + [Rewrite(one_wording(r.fact), r.new_answer) for r in rewrites[shared:]]
    for size in sizes:
        groups = [rewrites[start : start + size] for start in range(0, shared, size)]
        whole = tried(study, f"memit_{size}", model, groups, method="memit", **options)
        results[size] = replace(whole, prompts=whole.prompts[whole.prompts["fact"].isin(ids)])
    table = stacked(results, "facts_at_once")
    title = f"MEMIT on gpt2, scored on the same {shared} rewrites, with 95% intervals"
    measures = ("efficacy", "paraphrase", "neighborhood", "neighborhood_changed")
    study.run.figure(
        "many", ffnmem.plot.edit_scores, table, by="facts_at_once", measures=measures, title=title
    )
    tower = study.run.table("tower", ffnmem.try_edits, model, [TOWER], **options | {"generate": 30})
    return {"many": table, "shared": shared, "failed": len(whole.failed), "tower": tower.texts.iloc[0]}


def by_layer(study: Study, model: ffnmem.Model, known: list[Rewrite], options: dict) -> dict[str, Any]:
    """Where tracing finds each fact, against how well ROME rewrites it there."""
    run, layers = study.run, study.pick([1, 4, 7, 10], quick=[0, 1])
    facts = [one_wording(rewrite.fact) for rewrite in known]
    trace = run.table(
        "trace", ffnmem.trace, model, facts, sites="ffn", at="subject_last", window=3, samples=5
    )
    options = options | {"prefixes": options.get("prefixes", 4)}
    results = {
        layer: tried(study, f"layer_{layer}", model, known, layers=layer, **options) for layer in layers
    }
    table = stacked(results, "layer")
    title = f"ROME by layer of gpt2, on {len(known)} known facts, with 95% intervals"
    run.figure("layers", ffnmem.plot.edit_scores, table, by="layer", title=title)

    prompts = pd.concat({layer: result.prompts for layer, result in results.items()}, names=["layer"])
    unseen = prompts[prompts["kind"] == "paraphrase"]
    success = unseen.groupby(["fact", "layer"])["prob_after"].mean().unstack()
    effect = trace.pivot_table(index="fact", columns="layer", values="log_effect").loc[success.index, layers]
    default = default_layers(model, several=False)[0]
    traced = success.to_numpy()[range(len(success)), effect.to_numpy().argmax(1)]
    choices = pd.DataFrame(
        {"traced layer": traced, "default layer": success[default], "difference": traced - success[default]}
    ).melt(var_name="edited_in", ignore_index=False)
    return {
        "by_layer": table,
        "traced": summarise(trace[trace["layer"].isin(layers)], "log_effect", ["layer"]),
        "regained": trace.groupby("layer")["effect"].mean()[layers].max(),
        "choices": summarise(choices.reset_index(), "value", ["edited_in"]),
        "agree": int((effect.idxmax(axis=1) == success.idxmax(axis=1)).sum()),
        "default": default,
    }


def few_neurons(study: Study, model: ffnmem.Model, known: list[Rewrite], options: dict) -> dict[str, Any]:
    counts, facts = study.pick((1, 5, 20), quick=(1, 5)), [one_wording(rewrite.fact) for rewrite in known]
    located = study.run.table("located_known", ffnmem.locate, model, facts, k=counts[-1])
    first = {k: located.groupby("fact").head(k) for k in counts}
    results = {
        k: tried(study, f"neurons_{k}", model, known, method="neurons", neurons=first[k], **options)
        for k in counts
    }
    untuned = {name: options[name] for name in ("held_out", "generate")}
    swap = tried(study, "swap", model, known, method="swap", neurons=located, **untuned)
    table = stacked(results, "neurons")
    title = f"Optimising the values of located neurons in gpt2, on {len(known)} known facts"
    study.run.figure("few", ffnmem.plot.edit_scores, table, by="neurons", measures=TOP, title=title)
    return {"few": table, "swap": swap.summary.assign(neurons=f"{counts[-1]}, swapped")}


def chinese(study: Study, tuning: dict) -> dict[str, Any]:
    model, run = study.model("google-bert/bert-base-chinese"), study.run
    capitals = ffnmem.load_facts("bundled", language="zh", relations="capital")[: study.pick(None, quick=3)]
    france = next(fact for fact in capitals if fact.subject == "法国")
    correct = run.table("capitals", ffnmem.score, model, capitals).groupby("fact")["correct"].first()
    others = [fact for fact in capitals if fact != france and (correct[fact.id] or study.quick)]
    text = study.corpus("cmrc2018/cmrc2018_dev.json", language="zh")
    settings = {
        "Defaults, CMRC 2018": {"corpus": text[:-1], "corpus_tokens": 20_000},
        "Defaults, the package's text": {"corpus": list(ffnmem.read_corpus(None))},
        "No look-alikes, CMRC 2018": {"corpus": text[:-1], "corpus_tokens": 20_000, "lookalikes": 0},
    }
    rewrite, own_prompts, rows = Rewrite(france, "伦敦", neighbors=others), [f.prompts[0] for f in others], []
    for number, (name, options) in enumerate(settings.items()):
        found = run.table(
            f"chinese_{number}", ffnmem.try_edits, model, [rewrite], held_out=text[-1:], **options, **tuning
        )
        prompts = found.prompts
        near = prompts[prompts["kind"] == "neighbor"]
        own = near[near["prompt"].isin(own_prompts)]
        groups = {
            "edited prompt": prompts[prompts["kind"] == "rewrite"],
            "unseen wordings": prompts[prompts["kind"] == "paraphrase"],
            "other capitals": own,
            "other capitals, other wordings": near.drop(own.index).query("rank_before == 1"),
        }
        counts = {
            label: f"{np.sum(group['rank_after'] == 1)} of {len(group)}" for label, group in groups.items()
        }
        loss = found.loss.iloc[0]
        rows.append({"setting": name, **counts, "loss change": loss["loss_after"] - loss["loss_before"]})
        if not number:
            first = groups
    run.figure("chinese", ffnmem.plot.edit_answers, pd.concat(list(first.values())[:3]))
    return {"chinese": pd.DataFrame(rows), "groups": first, "layer": default_layers(model, several=False)[0]}


def main(study: Study) -> None:
    rewrites, text = counterfact(study), study.corpus("wikitext2/wiki.test.raw")
    held_out = [paragraph[:200] for paragraph in text[-300:] if len(paragraph) > 400][::10][:4] or text[-1:]
    tuning = study.pick({}, quick={"steps": 2, "prefixes": 1})
    options = {"held_out": held_out, "generate": 0, **tuning}
    found = chinese(study, tuning)

    model = study.model("openai-community/gpt2")
    scores = study.run.table(
        "known", ffnmem.score, model, [one_wording(rewrite.fact) for rewrite in rewrites]
    )
    known = [r for r, correct in zip(rewrites, scores["correct"], strict=True) if correct or study.quick]
    found |= {"known": len(known), "of": len(rewrites), "development": DEVELOPMENT}
    known = known[: study.pick(12, quick=2)]
    found |= few_neurons(study, model, known, options)
    found |= many_at_once(study, model, rewrites, options)
    found |= by_layer(study, model, known, options)
    found |= compare_methods(study, rewrites, text, options)
    study.run.report("Rewriting facts in the FFN's weights", *sections(study.run, found))


if __name__ == "__main__":
    launch(main)
