"""`locate`: one set of neurons for each fact."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

import numpy as np
import pandas as pd
import torch

from ffnmem.facts.fact import Fact, Facts, as_facts
from ffnmem.localise.controls import Controls, Pool, pool_of, settle_controls
from ffnmem.localise.erasure import Choice, Target, specific
from ffnmem.localise.gates import NO_UNITS, CleanGates
from ffnmem.localise.knowledge_neurons import adapts_with, knowledge_neurons
from ffnmem.localise.peers import FEWEST_PEERS, controls_for, peers
from ffnmem.localise.swaps import Bench, fact_swaps, name_swaps, swap_wordings
from ffnmem.localise.transplant import carriers, first_scores, sparing_the_name
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, encode, encode_fact
from ffnmem.model.scope import isolated
from ffnmem.progress import progress
from ffnmem.splitting import seed_for, splits
from ffnmem.units import as_neurons, existing, for_facts, unit_columns
from ffnmem.validation import check_choice, check_count

ERASING = ("specific", "knowledge_neurons", "gradient", "random")
MOST_WORDINGS, SWAPS, NAME_SWAPS = 8, 24, 12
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
    spare: str | None = None,
    **options: Any,
) -> pd.DataFrame:
    """At most `k` neurons for each fact, in the order in which they were chosen.

    The method `"specific"` seeks neurons that erase the fact when they are zeroed at all positions, but spare
    its controls. The controls are facts from `controls` that share the fact's relation, answer or subject,
    and unrelated facts. `controls` defaults to the other facts given and the bundled ones. `"gradient"` ranks
    neurons by gradient × activation and ignores the controls, `"random"` draws them at random, and
    `"knowledge_neurons"` is Dai et al.'s method, which takes `options`.

    `"transplant"` seeks neurons whose activations at the subject, when copied into a prompt about another
    subject, make the model give this fact's answer. Use them in `patch` with `at="subject"`. With
    `spare="name"`, the `k` neurons are chosen so that the model can still repeat the other subject's name.
    """
    check_choice("method", method, (*ERASING, "transplant"))
    if spare is not None and (spare, method) != ("name", "transplant"):
        raise ValueError(
            f'spare can only be "name", with method="transplant", not {spare!r} with {method!r}.'
        )
    choose = selector("specific" if method == "transplant" else method, k, seed, options)
    facts = list(dict.fromkeys(as_facts(facts)))
    if method == "knowledge_neurons":
        return knowledge_neurons(model, facts, k=k, **options)
    pool = pool_of(model, facts, controls, seed)
    tables = []
    for block in blocks(model, facts, "Locating facts"):
        if method == "transplant":
            chosen = [_transplanted(pool, own, k, spare) for own in block]
        else:
            controlled = (_controls(pool, own) if method == "specific" else {} for own in block)
            targets = [Target(own[:MOST_WORDINGS], c) for own, c in zip(block, controlled, strict=True)]
            chosen = chosen_by(choose, pool, targets, k)
        tables += [neuron_table(model, own[0].fact, c) for own, c in zip(block, chosen, strict=True)]
    return for_facts(pd.concat(tables, ignore_index=True), facts)


def chosen_by(choose: Selector, pool: Pool, targets: Sequence[Target], k: int) -> list[Choice]:
    """The specific search only ranks by its gradients, so it may take them in bfloat16."""
    if choose is not specific:
        return choose(CleanGates(pool.model), targets, k)
    with pool.screen.ranking():
        return specific(pool.clean, targets, k)


def _controls(pool: Pool, wordings: Sequence[Prompt]) -> Controls:
    lacking = next(pool.related(wordings[0].fact)["same_relation"], None) is None
    return for_choosing(controls_for(pool, wordings, peers(pool, wordings[0]) if lacking else ()))


def for_choosing(controls: Controls) -> Controls:
    """As many controls as the search gains from."""
    return {kind: prompts[: 2 if kind == "unrelated" else 6] for kind, prompts in controls.items() if prompts}


def _transplanted(pool: Pool, prompts: Sequence[Prompt], k: int, spare: str | None) -> Choice:
    model, fact = pool.model, prompts[0].fact
    prompts[0].positions("subject")  # refuses a fact that has none
    wordings = list(chain(*swap_wordings(pool, encode_fact(model, fact.with_answer(fact.answer)))))
    others = peers(pool, wordings[0])
    if len(others) < FEWEST_PEERS or not (swaps := fact_swaps(model, wordings, others, SWAPS)):
        logging.getLogger("ffnmem").warning(
            "%r gets no neurons, since no other subjects of its kind were found. Give some in controls=.",
            fact.id,
        )
        return Choice(NO_UNITS, np.zeros(0))
    bench = Bench(model, swaps, "neurons", screen=pool.screen)
    first = first_scores(bench)
    if spare is None:
        return Choice.best(carriers(bench, first, [swaps], k)[0], k)
    names = Bench(
        model,
        name_swaps(model, fact, others, NAME_SWAPS, slice(None)),
        "neurons",
        own=True,
        screen=pool.screen,
    )
    return Choice.best(sparing_the_name(bench, first, names, k), k)


def blocks(
    model: Model, facts: Sequence[Fact], description: str, size: int = FACTS_AT_A_TIME
) -> Iterator[list[list[Prompt]]]:
    """Each fact's usable wordings, a few facts at a time."""
    wordings = [list(own) for _, own in groupby(encode(model, facts), key=lambda prompt: prompt.fact.id)]
    with progress(description, len(wordings)) as advance:
        for start in range(0, len(wordings), size):
            yield (block := wordings[start : start + size])
            advance(len(block))


def neuron_table(model: Model, fact: Fact, choice: Choice) -> pd.DataFrame:
    real = existing(model, "neuron")[tuple(choice.units.T)]
    columns = unit_columns(model, "neuron", choice.units[real])
    return pd.DataFrame({"fact": str(fact.id), **columns, "score": choice.scores[real]})


def selector(method: str, k: int, seed: int, options: dict[str, Any]) -> Selector:
    """The method as a function of targets, each of which it treats alone."""
    check_choice("method", method, ERASING)
    check_count("k", k)
    check_count("seed", seed, minimum=0)
    allowed = set(knowledge_neurons.__kwdefaults__ or ()) if method == "knowledge_neurons" else set()
    if unknown := sorted(options.keys() - allowed):
        raise ValueError(f"The method {method!r} has no option {unknown[0]!r}.")

    def gradient(clean: CleanGates, target: Target, k: int) -> Choice:
        own = clean.of(target.wordings).values()
        return Choice.best(torch.stack([gates.everywhere[target.site] for gates in own]).mean(0), k)

    def random(clean: CleanGates, target: Target, k: int) -> Choice:
        model, rng = clean.model, np.random.default_rng(seed_for(seed, target.wordings[0].fact.id))
        width = model.n_neurons if target.site == "neurons" else model.n_heads * model.head_size
        return Choice.best(torch.from_numpy(rng.random((model.n_layers, width))), k)

    def paper(clean: CleanGates, target: Target, k: int) -> Choice:
        first, *others = (prompt.alone for prompt in target.wordings)
        fact = replace(first, paraphrases=[other.prompt for other in others])
        table = knowledge_neurons(clean.model, fact, k=k, **options)
        return Choice(as_neurons(clean.model, table).pairs, table["score"].to_numpy())

    if method == "specific":
        return specific
    one = {"gradient": gradient, "random": random, "knowledge_neurons": paper}[method]
    return lambda clean, targets, k: [one(clean, target, k) for target in targets]
