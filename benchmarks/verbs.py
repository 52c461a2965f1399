"""Every verb on one short prompt, one long prompt and many facts, beside a plain loop of `transformers`."""

from dataclasses import replace
from functools import partial

import torch
from _loop import Loop, needs
from _timing import timed
from _verbs import GENERATED, POOL, VALUES_A_FACT, asked, distinct_facts, from_command_line

import ffnmem
from ffnmem import Fact
from ffnmem.facts.corpus import bundled_corpus
from ffnmem.model.prompts import encode


def beside_passes(name: str, model: ffnmem.Model, plain: torch.nn.Module, facts: list[Fact]) -> float:
    """The seconds of plain torch for what some verbs do beside running the model."""
    every = model.n_layers * model.n_neurons

    def reading(rows: int) -> float:
        head, states = plain.get_output_embeddings(), torch.randn(rows, model.d_model)
        return timed(lambda: head(states).topk(10), repeats=2)[1]

    def ranking() -> float:
        tokens = torch.randn(sum(map(len, encode(model, facts))), every)
        return timed(lambda: tokens.topk(min(10, len(tokens)), dim=0), repeats=2)[1]

    def shuffling() -> float:
        words = torch.randn(2 + 2 * len(facts), every)
        return 999 * timed(lambda: [(g.mean(0), g.var(0)) for g in words.tensor_split([2])], repeats=3)[1]

    def writing() -> float:
        ids = torch.tensor([encode(model, facts[0])[0].ids])
        options = {"max_new_tokens": GENERATED, "min_new_tokens": GENERATED, "do_sample": False}
        return 2 * len(facts) * timed(partial(plain.generate, ids, **options))[1]

    return {
        "generate": writing,
        "project_values": lambda: reading(VALUES_A_FACT * len(facts)),
        "logit_lens": lambda: len(facts) * reading(2 * model.n_layers),
        "attribute, logprob_increase": lambda: len(facts) * reading(POOL),
        "find_triggers": ranking,
        "contrast": shuffling,
    }.get(name, float)()


def main() -> None:
    model, verbs = from_command_line(__doc__, "EleutherAI/pythia-160m")
    posed = asked if model.vocabulary.template else list
    loop, (short,) = Loop(model), posed(distinct_facts(1))
    lead = " ".join(" ".join(bundled_corpus("en")).split()[:80])
    long = replace(short, prompt=f"{lead}. {short.prompt}")
    print(f"| Verb | 1 fact | 1 fact of {len(encode(model, long)[0])} tokens | Many | Facts | Batched |")
    for name, verb in verbs.items():
        verb.call([short])  # fills the caches, for the count as for the timing
        cells = []
        for facts in ([short], [long], posed(distinct_facts(verb.many))):
            work = partial(verb.call, facts)
            runs, ours = timed(partial(needs, model, work))
            ours = ours if ours > 0.5 else timed(work, repeats=3)[1]  # Counting hardly slows a long call.
            beside = beside_passes(name, model, loop.plain, facts)
            cells.append(f"{ours:.2f} s ({(loop.seconds(runs, batched=False) + beside) / ours:.1f}×)")
        batched = (loop.seconds(runs, batched=True) + beside) / ours
        print(f"| `{name}` | {' | '.join(cells)} | {verb.many} | {batched:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
