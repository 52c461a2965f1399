"""One edit at a time, each on the unedited model."""

import tomllib
from pathlib import Path
from typing import Any

import pandas as pd
from _common import Study

import ffnmem
from _editing.inputs import GPT2, MEDIUM, counterfact, one_wording, settings, stacked, wikitext
from ffnmem import Evaluation, Fact, Rewrite, default_layers, summarise

CASES = tomllib.loads(Path(__file__).with_name("spillover.toml").read_text("utf-8"))


def tried(model: ffnmem.Model, items: list, **options: Any) -> Evaluation:
    """`try_edits` in one chunk, so that all the targets are found together."""
    return ffnmem.try_edits(model, items, generate=0, **options)


def rome(study: Study) -> dict[str, Any]:
    options, held_out = wikitext(study)
    rewrites = counterfact(study)[: study.pick(40, quick=2)]
    return {
        "rome": study.run.table(
            "rome", tried, study.model(MEDIUM), rewrites, held_out=held_out[:2], **options
        ).summary
    }


def spillover(study: Study, language: str, **options: Any) -> pd.DataFrame:
    """For each edit with the default settings: what the model says of its subject and of its neighbours."""
    case, rewrites = CASES[language], []

    def capital(country: str, paraphrase: str | None = None) -> Fact:
        return Fact(case["prompt"], case["capitals"][country], subject=country, paraphrases=paraphrase)

    for country, city, others in case["edits"][: study.pick(None, quick=1)]:
        neighbors = list(map(capital, others.split()))[: study.pick(None, quick=1)]
        rewrites.append(Rewrite(capital(country, case.get("paraphrase")), city, neighbors=neighbors))
    text = [f"{fact.prompts[0]} {fact.answer}" for fact in rewrites[0].neighbors]
    model = study.model(case["model"])
    found = study.run.table(
        f"spillover_{language}", tried, model, rewrites, held_out=text, **options, **settings(study)
    )
    rows = []
    for rewrite in rewrites:
        prompts = found.prompts[found.prompts["fact"] == rewrite.fact.id]
        own, unseen, near = (
            prompts[prompts["kind"] == kind] for kind in ("rewrite", "paraphrase", "neighbor")
        )
        rows.append(
            {
                "edit": f"{rewrite.fact.subject} → {rewrite.new_answer}",
                "generated": own["text_after"].item(),
                "took": int(own["generated_after"].sum()),
                "wordings": len(unseen),
                "wordings with the new answer": unseen["generated_after"].sum(),
                "neighbours": len(near),
                "moved to the new answer": (
                    near["rival_generated_after"] & ~near["rival_generated_before"]
                ).sum(),
                "right before": near["generated_before"].sum(),
                "still right": (near["generated_before"] & near["generated_after"]).sum(),
            }
        )
    return pd.DataFrame(rows)


def chinese(study: Study) -> dict[str, Any]:
    return {"chinese": spillover(study, "zh", corpus=list(ffnmem.read_corpus(None)))}


def chat(study: Study) -> dict[str, Any]:
    return {"chat": spillover(study, "en")}


def consequences(study: Study) -> dict[str, Any]:
    """KnowEdit's rewrites one by one, and MQuAKE's a case at a time."""
    if study.quick:
        fact = counterfact(study)[0].fact
        following = [
            Fact("Oslo is the capital of", "France", relation=name)
            for name in ("multi_hop", "reversed", None)
        ]
        sets = {"KnowEdit": [Rewrite(fact, "Rome", portability=following)]}
    else:
        cases: dict[str | None, list[Rewrite]] = {}
        for rewrite in ffnmem.load_rewrites(study.data("mquake/MQuAKE-hard.json"), limit=5):
            cases.setdefault(rewrite.case, []).append(rewrite)
        knowedit = ffnmem.load_rewrites(study.data("knowedit/ZsRE-test-all.json"), limit=20)
        sets = {"KnowEdit": knowedit, "MQuAKE": list(cases.values())}
    model, options = (
        study.model(GPT2),
        {"method": "memit", "held_out": wikitext(study)[1][:1], **settings(study)},
    )
    results = {
        name: study.run.table(name.lower(), tried, model, items, **options) for name, items in sets.items()
    }
    return {"consequences": stacked(results, "set")}


def circuit_layers(study: Study) -> dict[str, Any]:
    """Edit each fact in the median layer of its circuit's subject neurons, and in the default layer."""
    model, run = study.model(GPT2), study.run
    facts = study.facts(language="en", relations=["capital", "language", "landmark_city"])
    known = run.table("known", ffnmem.score, model, list(map(one_wording, facts)))["correct"]
    facts = ffnmem.sample(
        [f for f, right in zip(facts, known, strict=True) if right or study.quick],
        study.pick(10, quick=2),
        seed=0,
    )
    neurons = run.table("subject_neurons", ffnmem.locate, model, facts, method="transplant", k=20)
    layers, default = (
        neurons.groupby("fact")["layer"].quantile(0.5, interpolation="lower"),
        default_layers(model, several=False)[0],
    )
    options = {"held_out": wikitext(study)[1][:1], "prefixes": 5, **settings(study)}
    rewrites = {
        fact.id: Rewrite(
            fact,
            next(
                f.answer
                for f in study.facts(language="en", relations=fact.relation)[::-1]
                if f.answer != fact.answer
            ),
        )
        for fact in facts
        if fact.id in layers
    }
    prompts = {}
    for layer in sorted({default, *layers}):
        own = [rewrite for name, rewrite in rewrites.items() if layer in (default, layers[name])]
        prompts[layer] = run.table(f"layer_{layer}", tried, model, own, layers=layer, **options).prompts
    table = pd.concat(prompts, names=["layer"]).reset_index("layer")
    table["share"] = 100.0 * table["generated_after"].where(
        table["kind"] != "neighbor", table["rival_generated_after"]
    )
    shares = [
        table[table["layer"] == place].groupby(["kind", "fact"])["share"].mean()
        for place in (table["fact"].map(layers), default)
    ]
    choices = pd.DataFrame(
        {"circuit's layer": shares[0], "default layer": shares[1], "difference": shares[0] - shares[1]}
    )
    long = choices.melt(var_name="edited in", ignore_index=False).reset_index()
    return {
        "choices": summarise(long, "value", ["kind", "edited in"]),
        "circuit_layers": sorted(layers),
        "default": default,
    }
