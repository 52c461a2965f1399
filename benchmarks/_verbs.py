"""Every public verb that runs a model, as a function of some facts."""

import argparse
import atexit
import logging
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import cycle, islice
from typing import Any

import pandas as pd
import torch
import transformers as hf

import ffnmem
from ffnmem import Fact, Model, Rewrite

SOURCE = Fact("The capital of Peru is", "Lima", subject="Peru")
POOL, VALUES_A_FACT, GENERATED = 200, 20, 16


@dataclass(frozen=True)
class Verb:
    """`many` facts count as many. An `uneven` verb takes longer on some facts than on others."""

    call: Callable[[list[Fact]], Any]
    many: int = 64
    uneven: bool = False


def distinct_facts(count: int) -> list[Fact]:
    """The bundled English facts in one wording. Past their number, a figure follows the subject."""
    bundled = ffnmem.load_facts("bundled", language="en", limit=count)
    facts = []
    for index, fact in enumerate(islice(cycle(bundled), count)):
        subject = f"{fact.subject} {index // len(bundled)}".removesuffix(" 0")
        facts.append(replace(fact.with_subject(subject), paraphrases=(), id=str(index)))
    return facts


def asked(facts: list[Fact]) -> list[Fact]:
    """The facts as questions, for a chat model."""
    return [replace(fact, prompt=f"Please, {fact.prompt.replace('[Y]', '')} what?") for fact in facts]


def sentences(facts: list[Fact]) -> list[str]:
    return [f"{fact.prompts[0]} [[{fact.answer}]]" for fact in facts]


def some_neurons(model: Model, count: int) -> list[tuple[int, int]]:
    """Spread evenly over the layers."""
    return [(number % model.n_layers, number // model.n_layers) for number in range(count)]


def units(model: Model, count: int) -> pd.DataFrame:
    """The same as a table, which for a mixture names an expert too."""
    table = pd.DataFrame(some_neurons(model, count), columns=["layer", "neuron"])
    return table.assign(expert=table["neuron"] % model.n_experts) if model.n_experts else table


def from_command_line(description: str | None, default_model: str) -> tuple[Model, dict[str, Verb]]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=default_model, help='or "mixture", for one with random weights')
    parser.add_argument("--only", nargs="+", metavar="VERB")
    parser.add_argument("--memory", type=int, metavar="MB", help="the model's budget")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    model = ffnmem.load_model(_mixture() if options.model == "mixture" else options.model, device="cpu")
    model.memory = options.memory * 10**6 if options.memory else model.memory
    lacking = ("edit", "fit_linear", "linearize", "walk_ffn") if model.n_experts else ("experts",)
    named = [(name, verb) for name, verb in _verbs(model).items() if name.split(",")[0] not in lacking]
    return model, {
        name: verb for name, verb in named if not options.only or name.split(",")[0] in options.only
    }


def _mixture() -> str:
    """A Qwen3-MoE of 170M parameters: 8 layers of 16 experts, 4 of which fire for a token."""
    size = {"hidden_size": 768, "num_hidden_layers": 8, "num_attention_heads": 12, "vocab_size": 50257}
    experts = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    torch.manual_seed(0)
    hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**size, **experts)).save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
    return folder


def _verbs(model: Model) -> dict[str, Verb]:
    pairs, corpus = units(model, 20), list(ffnmem.read_corpus(None))
    fit, erased = cache(partial(ffnmem.fit_linear, model)), ffnmem.erase(model, pairs)
    heads = pd.DataFrame(some_neurons(model, 12), columns=["layer", "head"])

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
        "measure": on_facts(ffnmem.measure, change=[ffnmem.Scale(pairs), ffnmem.Scale(heads)]),
        "generate": Verb(
            lambda facts: ffnmem.generate(model, facts, ffnmem.Scale(pairs), max_tokens=GENERATED), 16
        ),
        "against_chance": on_facts(ffnmem.against_chance, 4, neurons=pairs),
        "attribute, verified": attribute("verified", 8),
        "attribute, gradient": attribute("gradient"),
        "attribute, relp": attribute("relp"),
        "attribute, direct": attribute("direct"),
        "attribute, integrated_gradients": attribute("integrated_gradients", 8),
        "attribute, ablation": attribute("ablation", 8, neurons=units(model, POOL)),
        "attribute, logprob_increase": attribute("logprob_increase", 8, neurons=units(model, POOL)),
        "attribute, heads": attribute("verified", 8, unit="head"),
        "locate": on_facts(ffnmem.locate, 8),
        "locate, transplant": on_facts(ffnmem.locate, 4, method="transplant"),
        "ffn_share": on_facts(ffnmem.ffn_share, 4),
        "verify": Verb(partial(ffnmem.verify, model), 2, uneven=True),
        "circuit": Verb(lambda facts: [ffnmem.circuit(model, fact) for fact in facts], 2),
        "experts": on_facts(ffnmem.experts, 8),
        "hidden_states": Verb(partial(ffnmem.hidden_states, model)),
        "head_cards": Verb(lambda facts: [ffnmem.head_cards(model, heads, fact) for fact in facts], 2),
        "trace": on_facts(ffnmem.trace, 8, by_role=True, samples=1),
        "trace_neurons": on_facts(ffnmem.trace_neurons, 8, samples=1),
        "knock_out": on_facts(ffnmem.knock_out),
        "graft": on_facts(ffnmem.graft, donor=model),
        "logit_lens": on_facts(ffnmem.logit_lens),
        "linearize": Verb(lambda facts: ffnmem.linearize(model, facts, fit=fit())),
        "fit_linear": Verb(lambda facts: ffnmem.fit_linear(model, sentences(facts))),
        "find_triggers": Verb(lambda facts: ffnmem.find_triggers(model, None, sentences(facts))),
        "contrast": Verb(
            lambda facts: ffnmem.contrast(model, sentences([SOURCE] * 2), sentences(facts) * 2), 32
        ),
        "walk_ffn": Verb(lambda facts: [ffnmem.walk_ffn(model, text) for text in sentences(facts)], 8),
        "project_values": Verb(
            lambda facts: ffnmem.project_values(model, units(model, VALUES_A_FACT * len(facts)))
        ),
        "neuron_cards": Verb(
            lambda facts: ffnmem.neuron_cards(model, units(model, 10 * len(facts)), facts[0]), 2
        ),
        "edit, rome": editing("rome", 2),
        "edit, memit": editing("memit", 8),
        "edit, neurons": editing("neurons", 2),
        "evaluate_edit": Verb(lambda facts: ffnmem.evaluate_edit(model, erased, rewrites(facts))),
        "study": Verb(study, 4, uneven=True),
    }
