"""Every public verb that runs a model, as a function of some facts."""

import argparse
import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import ffnmem
from ffnmem import Fact, Model, Rewrite

SOURCE = Fact("The capital of Peru is", "Lima", subject="Peru")
POOL, VALUES_A_FACT = 200, 20


@dataclass(frozen=True)
class Verb:
    """`many` is the number of facts that counts as many."""

    call: Callable[[list[Fact]], Any]
    many: int = 64


def distinct_facts(count: int) -> list[Fact]:
    """The bundled English facts in one wording. Past their number, a figure follows the subject."""
    bundled = ffnmem.load_facts("bundled", language="en", limit=count)
    facts = []
    for index, fact in enumerate(islice(cycle(bundled), count)):
        subject = f"{fact.subject} {index // len(bundled)}".removesuffix(" 0")
        facts.append(replace(fact.with_subject(subject), paraphrases=(), id=str(index)))
    return facts


def sentences(facts: list[Fact]) -> list[str]:
    return [f"{fact.prompts[0]} [[{fact.answer}]]" for fact in facts]


def some_neurons(model: Model, count: int) -> list[tuple[int, int]]:
    """Spread evenly over the layers."""
    return [(number % model.n_layers, number // model.n_layers) for number in range(count)]


def from_command_line(description: str | None, default_model: str) -> tuple[Model, dict[str, Verb]]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=default_model)
    parser.add_argument("--only", nargs="+", metavar="VERB")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    model = ffnmem.load_model(options.model, device="cpu")
    named = _verbs(model).items()
    return model, {
        name: verb for name, verb in named if not options.only or name.split(",")[0] in options.only
    }


def _verbs(model: Model) -> dict[str, Verb]:
    pairs, corpus = some_neurons(model, 20), list(ffnmem.read_corpus(None))
    fit, erased = ffnmem.fit_linear(model), ffnmem.erase(model, pairs)

    def on_facts(verb: Callable[..., Any], many: int = 64, **options: Any) -> Verb:
        return Verb(partial(verb, model, **options), many)

    def rewrites(facts: list[Fact]) -> list[Rewrite]:
        return [Rewrite(fact, "Oslo" if fact.answer == "Lima" else "Lima") for fact in facts]

    def editing(method: str, many: int) -> Verb:
        return Verb(lambda facts: ffnmem.edit(model, rewrites(facts), method=method, corpus=corpus), many)

    def study(facts: list[Fact]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            ffnmem.study(model, facts, folder)

    def attribute(method: str, many: int = 64, **options: Any) -> Verb:
        return on_facts(ffnmem.attribute, many, method=method, **options)

    return {
        "score": on_facts(ffnmem.score),
        "knows": on_facts(ffnmem.knows),
        "activations": on_facts(ffnmem.activations),
        "ablate": on_facts(ffnmem.ablate, neurons=pairs),
        "amplify": on_facts(ffnmem.amplify, neurons=pairs),
        "patch": on_facts(ffnmem.patch, source=SOURCE, neurons=pairs),
        "against_chance": on_facts(ffnmem.against_chance, 4, neurons=pairs),
        "attribute, verified": attribute("verified", 8),
        "attribute, gradient": attribute("gradient"),
        "attribute, relp": attribute("relp"),
        "attribute, direct": attribute("direct"),
        "attribute, integrated_gradients": attribute("integrated_gradients", 8),
        "attribute, ablation": attribute("ablation", 8, neurons=some_neurons(model, POOL)),
        "attribute, logprob_increase": attribute("logprob_increase", 8, neurons=some_neurons(model, POOL)),
        "locate": on_facts(ffnmem.locate, 8),
        "verify": on_facts(ffnmem.verify, 4),
        "trace": on_facts(ffnmem.trace, 8, by_role=True, samples=1),
        "trace_neurons": on_facts(ffnmem.trace_neurons, 8, samples=1),
        "knock_out": on_facts(ffnmem.knock_out),
        "graft": on_facts(ffnmem.graft, donor=model),
        "logit_lens": on_facts(ffnmem.logit_lens),
        "linearize": on_facts(ffnmem.linearize, fit=fit),
        "fit_linear": Verb(lambda facts: ffnmem.fit_linear(model, sentences(facts))),
        "find_triggers": Verb(lambda facts: ffnmem.find_triggers(model, None, sentences(facts))),
        "contrast": Verb(
            lambda facts: ffnmem.contrast(model, sentences([SOURCE] * 2), sentences(facts) * 2), 32
        ),
        "walk_ffn": Verb(lambda facts: [ffnmem.walk_ffn(model, text) for text in sentences(facts)], 8),
        "project_values": Verb(
            lambda facts: ffnmem.project_values(model, some_neurons(model, VALUES_A_FACT * len(facts)))
        ),
        "neuron_cards": Verb(
            lambda facts: ffnmem.neuron_cards(model, some_neurons(model, 10 * len(facts)), facts[0]), 2
        ),
        "edit, rome": editing("rome", 2),
        "edit, memit": editing("memit", 8),
        "edit, neurons": editing("neurons", 2),
        "evaluate_edit": Verb(lambda facts: ffnmem.evaluate_edit(model, erased, rewrites(facts))),
        "study": Verb(study, 8),
    }
