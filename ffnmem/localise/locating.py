"""`locate`: one set of neurons for each fact."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import torch

from ffnmem.facts.fact import Fact, Facts, as_facts
from ffnmem.localise.controls import Pool, control_facts, settle_controls
from ffnmem.localise.gates import CleanGates
from ffnmem.localise.knowledge_neurons import adapts_with, knowledge_neurons
from ffnmem.localise.specific import Choice, Target, specific
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, encode
from ffnmem.model.scope import isolated
from ffnmem.progress import progress
from ffnmem.splitting import seed_for, splits
from ffnmem.units import for_facts
from ffnmem.validation import check_choice, check_count

METHODS = ("specific", "knowledge_neurons", "gradient", "random")
MOST_WORDINGS = 8
FACTS_AT_A_TIME = 16

Selector = Callable[[CleanGates, Sequence[Target], int], list[Choice]]


@splits(
    prepare=settle_controls,
    fewest=FACTS_AT_A_TIME,
    together=adapts_with,
    together_if=lambda arguments: arguments["method"] == "knowledge_neurons",
)
@isolated
def locate(
    model: Model,
    facts: Facts,
    *,
    method: str = "specific",
    k: int = 50,
    controls: Facts | None = None,
    seed: int = 0,
    **options: Any,
) -> pd.DataFrame:
    """At most `k` neurons for each fact, in the order in which they were chosen.

    `"specific"` seeks neurons whose removal at all positions erases the fact and spares its controls: facts
    from `controls` with its relation, its answer or its subject, and unrelated ones. These default to the
    other facts given, or to the bundled ones for a lone fact. `"gradient"` is the same estimate with no
    regard for controls, `"random"` is chance, and `"knowledge_neurons"` is Dai et al.'s choice, which takes
    `options`.
    """
    choose = selector(method, k, seed, options)
    facts = list(dict.fromkeys(as_facts(facts)))
    if method == "knowledge_neurons":
        return knowledge_neurons(model, facts, k=k, **options)
    pool, clean = Pool(model, control_facts(facts, controls), seed), CleanGates(model, "neurons")
    tables = []
    for block in blocks(model, facts, "Locating facts"):
        targets = [
            Target(own[:MOST_WORDINGS], pool.controls(own[0].fact, own) if method == "specific" else {})
            for own in block
        ]
        tables += [
            neuron_table(own[0].fact, c) for own, c in zip(block, choose(clean, targets, k), strict=True)
        ]
    return for_facts(pd.concat(tables, ignore_index=True), facts)


def blocks(model: Model, facts: Sequence[Fact], description: str) -> Iterator[list[list[Prompt]]]:
    """Each fact's usable wordings, a few facts at a time."""
    wordings = [list(own) for _, own in groupby(encode(model, facts), key=lambda prompt: prompt.fact.id)]
    with progress(description, len(wordings)) as advance:
        for start in range(0, len(wordings), FACTS_AT_A_TIME):
            yield (block := wordings[start : start + FACTS_AT_A_TIME])
            advance(len(block))


def neuron_table(fact: Fact, choice: Choice) -> pd.DataFrame:
    layer, neuron = choice.units.T
    return pd.DataFrame({"fact": str(fact.id), "layer": layer, "neuron": neuron, "score": choice.scores})


def selector(method: str, k: int, seed: int, options: dict[str, Any]) -> Selector:
    """The method as a function of targets, each of which it treats alone."""
    check_choice("method", method, METHODS)
    check_count("k", k)
    check_count("seed", seed, minimum=0)
    allowed = set(knowledge_neurons.__kwdefaults__ or ()) if method == "knowledge_neurons" else set()
    if unknown := sorted(options.keys() - allowed):
        raise ValueError(f"The method {method!r} has no option {unknown[0]!r}.")

    def gradient(clean: CleanGates, target: Target, k: int) -> Choice:
        own = clean.of(target.wordings).values()
        return _best(torch.stack([gates.everywhere for gates in own]).mean(0).numpy(), k)

    def random(clean: CleanGates, target: Target, k: int) -> Choice:
        shape = clean.shape
        return _best(np.random.default_rng(seed_for(seed, target.wordings[0].fact.id)).random(shape), k)

    def paper(clean: CleanGates, target: Target, k: int) -> Choice:
        first, *others = (prompt.alone for prompt in target.wordings)
        fact = replace(first, paraphrases=[other.prompt for other in others])
        table = knowledge_neurons(clean.model, fact, k=k, **options)
        return Choice(table[["layer", "neuron"]].to_numpy(np.int64), table["score"].to_numpy())

    if method == "specific":
        return specific
    one = {"gradient": gradient, "random": random, "knowledge_neurons": paper}[method]
    return lambda clean, targets, k: [one(clean, target, k) for target in targets]


def _best(scores: np.ndarray, k: int) -> Choice:
    chosen = np.argsort(-scores, axis=None, kind="stable")[:k]
    return Choice(np.stack(np.unravel_index(chosen, scores.shape), 1), scores.ravel()[chosen].astype(float))
