"""The router test on real facts: does attention only bring the subject to the neurons that answer?"""

import random
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from _common import Study
from _wording import spread
from ffnmem.engine.neurons import pairs_by_fact

import ffnmem
from ffnmem import Fact, Model, Section
from ffnmem.engine.batches import batches
from ffnmem.engine.reading import read_site
from ffnmem.engine.results import prompt_table
from ffnmem.localise.chance import matched_random
from ffnmem.model.prompts import encode
from ffnmem.splitting import seed_for
from ffnmem.statistics import summarise

# GPT-2 parks attention on its first token. With a BOS there, blocking the subject doesn't remove that too.
MODELS = {
    "openai-community/gpt2": ({"prepend_bos": True}, "known_1000", None),
    "google-bert/bert-base-chinese": ({}, "bundled", "zh"),
}
TRIED, TESTED, NEURONS = 250, 50, 20
METHOD = (
    f"Of {TRIED} facts from known_1000 (Meng et al. 2022) for gpt2, and of the bundled Chinese ones for "
    f"bert-base-chinese, up to {TESTED} are drawn whose answer is the top prediction and can't be copied. "
    f"gpt2 gets a BOS. A fact's neurons are the top {NEURONS} by gradient × activation where the answer is "
    "predicted. Each look-alike is another neuron of the same layer and about the same activation there. "
    "In the tables, no position outside the subject can read the subject in any layer. The figures block "
    "only the answer's positions, in a sliding window.",
    "Rescue puts neurons back to their unblocked activations while the block stays. Silencing sets them to "
    "their blocked activations and leaves attention free. If attention only routes and the FFN at the "
    "answer recalls, rescuing that whole FFN should bring the answer back, and silencing it should remove "
    "the answer. What survives silencing was carried there by attention. It may still have come from an "
    "FFN at the subject, which this test can't see and causal tracing can. The shares rescued and "
    "surviving are of the mean probability lost, which their intervals take as fixed.",
)


def look_alikes(model: Model, facts: list[Fact], neurons: pd.DataFrame) -> pd.DataFrame:
    pairs, tables = pairs_by_fact(model, facts, neurons), []
    for batch in batches(model, encode(model, facts)):
        for prompt, activations in zip(batch.prompts, read_site(batch, "answer"), strict=True):
            sizes, rng = (
                activations.abs().mean(1).cpu().numpy(),
                np.random.default_rng(seed_for(0, prompt.fact.id)),
            )
            layer, neuron = matched_random(sizes, pairs[prompt.fact.id], 1, rng)[0].T
            tables.append(prompt_table([prompt], len(layer), layer=layer, neuron=neuron))
    return pd.concat(tables, ignore_index=True)


def measure(study: Study, source: str) -> pd.DataFrame:
    """The knock-out of all layers, once for each set of neurons."""
    loading, data, language = MODELS[source]
    run, model, name = study.run, study.model(source, **loading), source.split("/")[1]
    tried = [replace(fact, paraphrases=()) for fact in study.facts(data, language=language, limit=TRIED)]
    known = run.table(f"{name}-known", ffnmem.knows, model, tried)
    usable = set(known["fact"][known["correct"] & ~known["copyable"]])
    facts = study.pick([fact for fact in tried if fact.id in usable], quick=tried[:3])
    facts = random.Random(0).sample(facts, min(TESTED, len(facts)))

    top = run.table(f"{name}-neurons", ffnmem.attribute, model, facts, method="gradient", top_k=NEURONS)
    sliding = run.table(f"{name}-windows", ffnmem.knock_out, model, facts, top)
    run.figure(name, ffnmem.plot.knockout_curve, sliding, title=f"The answer can't read the subject: {name}")
    sets = {
        "fact": top,
        "look-alike": run.table(f"{name}-look-alikes", look_alikes, model, facts, top),
        "all": pd.DataFrame(
            product(range(model.n_layers), range(model.n_neurons)), columns=["layer", "neuron"]
        ),
    }
    block = {"at": "others", "layers": list(range(model.n_layers))}
    return pd.concat(
        run.table(f"{name}-{kind}", ffnmem.knock_out, model, facts, neurons, **block).assign(
            model=name, neurons=kind, known=len(usable)
        )
        for kind, neurons in sets.items()
    )


def router(study: Study) -> tuple[list[str], Section]:
    """The findings and the report's section."""
    rows = pd.concat([measure(study, source) for source in MODELS], ignore_index=True)
    lost = (rows["prob_before"] - rows["prob_after"]).groupby(rows["model"]).transform("mean")
    rows["rescued"] = (rows["prob_rescued"] - rows["prob_after"]) / lost
    rows["surviving"] = (rows["prob_silenced"] - rows["prob_after"]) / lost
    by = ["model", "neurons"]
    means = rows.groupby(by, sort=False)[
        ["prob_before", "prob_after", "prob_rescued", "prob_silenced"]
    ].mean()
    long = rows.melt([*by, "fact"], ["firing", "rescued", "surviving"], "measure")
    shares = summarise(long, "value", [*by, "measure"]).sort_values(by, kind="stable", ignore_index=True)
    study.run.save("router-probabilities", means.reset_index(), summary=True)
    study.run.save("router-shares", shares, summary=True)

    findings = []
    for name, own in rows.groupby("model", sort=False):
        share = shares[shares["model"] == name].set_index(["neurons", "measure"]).T
        before, after = means.loc[(name, "fact"), ["prob_before", "prob_after"]]
        quieter = share["fact", "firing"]["high"] < share["look-alike", "firing"]["low"]
        carried = share["all", "surviving"]["low"] > 0
        findings += [
            f"Router test on {name} ({own['fact'].nunique()} of {own['known'].iloc[0]} known facts): "
            f"cutting off the subject takes the answer from {before:.3f} to {after:.3f}. The fact's neurons "
            f"keep {spread(share['fact', 'firing'], '.0%')} of their activation, and look-alikes "
            f"{spread(share['look-alike', 'firing'], '.0%')}, so attention "
            f"{'does' if quieter else 'is not shown to'} switch on the fact's neurons in particular. "
            f"Holding just those at their blocked values leaves {spread(share['fact', 'surviving'], '.0%')} "
            "of what depends on the subject, and the look-alikes "
            f"{spread(share['look-alike', 'surviving'], '.0%')}. Putting just those back returns "
            f"{spread(share['fact', 'rescued'], '.0%')} of the lost probability, and putting back the whole "
            f"FFN at the answer returns {spread(share['all', 'rescued'], '.0%')}. With attention free and "
            f"that FFN held as it is without the subject, {spread(share['all', 'surviving'], '.0%')} "
            "survives: "
            + (
                "that much of the answer arrives without the FFN there seeing the subject."
                if carried
                else "there is no sign that attention delivers the answer without it."
            )
        ]
    show = ["router-probabilities", "router-shares", *rows["model"].unique()]
    return findings, Section("The router test", METHOD, show)
