"""One evaluation for every edit: did it take, does it generalise, and what else did it change?"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from ffnmem.editing.edits import Edit, updated
from ffnmem.editing.methods import Options, edits
from ffnmem.editing.metrics import Evaluation
from ffnmem.editing.training_prompts import Rewrites, as_rewrites
from ffnmem.engine.batches import run
from ffnmem.engine.decoding import continuations
from ffnmem.engine.reading import ranked_answers
from ffnmem.engine.results import prediction, prompt_table
from ffnmem.engine.variants import Variant
from ffnmem.facts.corpus import Corpus, bundled_corpus, read_corpus
from ffnmem.facts.rewrite import Rewrite
from ffnmem.facts.wording import language_of
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage, Prompt, encode, encode_fact, excerpts
from ffnmem.model.scope import isolated
from ffnmem.splitting import concatenate, splits
from ffnmem.units import Neurons
from ffnmem.validation import as_list, check_count

_EXCERPT = 128


@dataclass(frozen=True)
class _Test:
    """`wanted` ends in the answer that the edited model should give, and `rival` in the one it shouldn't."""

    rewrite: Rewrite
    kind: str
    wanted: Prompt
    rival: Prompt


@isolated
def evaluate_edit(
    model: Model, edit: Edit, rewrites: Rewrites, *, corpus: Corpus | None = None, generate: int = 20
) -> Evaluation:
    """Compare the model before and after the edit, on the rewrites, their neighbours and ordinary text.

    `corpus` defaults to the package's own text in the rewrites' languages. `generate` is how many tokens a
    causal model writes after each rewrite's prompt; a masked one fills in the answer. 0 skips both.
    """
    if not isinstance(edit, Edit):
        raise ValueError(f"Expected an Edit, as edit and erase return, not {edit!r:.80}.")
    edit.check(model)
    return next(_evaluations(model, [edit], [as_rewrites(rewrites)], corpus, generate))


@splits()
@isolated
def try_edits(
    model: Model,
    rewrites: Rewrite | Iterable[Rewrites],
    *,
    method: str = "rome",
    layers: int | Iterable[int] | None = None,
    corpus: Corpus | None = None,
    seed: int = 0,
    neurons: Neurons | None = None,
    corpus_tokens: int | None = None,
    held_out: Corpus | None = None,
    generate: int = 20,
    **settings: float,
) -> Evaluation:
    """`edit` the unedited model for each item on its own, and evaluate it. An item is a rewrite or a list.

    The loss is measured on `held_out`, which `evaluate_edit` calls `corpus`.
    """
    items = as_list(rewrites)
    groups = [as_rewrites(item) for item in items or [items]]
    made = edits(model, groups, Options(method, layers, corpus, seed, neurons, corpus_tokens, settings))
    return concatenate(list(_evaluations(model, made, groups, held_out, generate)))


def _evaluations(
    model: Model, made: Iterable[Edit], groups: list[list[Rewrite]], corpus: Corpus | None, generate: int
) -> Iterator[Evaluation]:
    check_count("generate", generate, minimum=0)
    given = None if corpus is None else tuple(read_corpus(corpus))
    encode(model, [rewrite.fact for group in groups for rewrite in group])  # says how many are skipped
    all_tests = [[test for rewrite in group for test in _tests(model, rewrite)] for group in groups]
    unedited: dict[tuple[str, ...], float] = {}
    for edit, group, tests in zip(made, groups, all_tests, strict=True):
        languages = sorted({language_of(test.wanted.text) for test in tests})
        texts = given or tuple(text for language in languages for text in bundled_corpus(language))
        ordinary = [text for text in excerpts(model, texts, length=_EXCERPT, predict=True) if text.answer]
        if not ordinary:
            raise ValueError("The corpus has too little text to measure a loss on.")
        own = [test for test in tests if test.kind == "rewrite"] if generate else []
        with updated(model, edit.updates):
            after, loss = _answers(model, tests), _loss(model, ordinary)
            written = _written(model, own, generate)
        before = _answers(model, tests)
        if texts not in unedited:
            unedited[texts] = _loss(model, ordinary)

        name = f"{group[0].fact.id} ⇒ {group[0].new_answer}" + (
            f" and {len(group) - 1} more" if group[1:] else ""
        )
        prompts = _keyed(
            tests, name, kind=[t.kind for t in tests], answer=[t.wanted.fact.answer for t in tests]
        )
        for column in before:
            prompts[f"{column}_before"], prompts[f"{column}_after"] = before[column], after[column]
        prompts["changed"] = prompts.pop("tokens_before") != prompts.pop("tokens_after")
        # A neighbour whose own answer is the new one has no rival. It must keep its top answer.
        alike = pd.Series([test.wanted.fact.answer == test.rival.fact.answer for test in tests])
        prompts.loc[alike, "success_before"] = True
        prompts.loc[alike, "success_after"] = ~prompts["changed"] | (prompts["rank_after"] == 1)
        # Nor has an inserted answer. It succeeds only as the top one.
        inserted = alike & (prompts["kind"] != "neighbor")
        for when in ("before", "after"):
            prompts.loc[inserted, f"success_{when}"] = prompts[f"rank_{when}"] == 1
            prompts.loc[inserted, f"rival_prob_{when}"] = float("nan")
        losses = {"edit": name, "facts": len(group), "loss_before": unedited[texts], "loss_after": loss}
        yield Evaluation(
            prompts,
            pd.DataFrame([losses]),
            _keyed(own, name, before=_written(model, own, generate), after=written),
        )


def _tests(model: Model, rewrite: Rewrite) -> list[_Test]:
    wordings = zip(encode_fact(model, rewrite.new_fact), encode_fact(model, rewrite.fact), strict=True)
    tests = [
        _Test(rewrite, "paraphrase" if n else "rewrite", new, old) for n, (new, old) in enumerate(wordings)
    ]
    for neighbor in rewrite.neighbors:
        moved = encode_fact(model, neighbor.with_answer(rewrite.new_answer))
        kept = encode_fact(model, neighbor)
        tests += [_Test(rewrite, "neighbor", *pair) for pair in zip(kept, moved, strict=True)]
    return tests


def _keyed(tests: Sequence[_Test], name: str, **columns: object) -> pd.DataFrame:
    table = prompt_table([test.wanted for test in tests], 1, edit=name, **columns)
    return table.assign(fact=pd.Series([str(test.rewrite.fact.id) for test in tests], dtype=str))


def _answers(model: Model, tests: Sequence[_Test]) -> pd.DataFrame:
    """`success`: the wanted answer beats its rival in mean log-probability per token, as in CounterFact."""
    found = ranked_answers(model, [test.wanted for test in tests] + [test.rival for test in tests])

    def row(test: _Test) -> dict[str, object]:
        wanted, rival = found[test.wanted], found[test.rival]
        return {
            "prob": wanted.prob,
            "rival_prob": rival.prob,
            "success": wanted.logprob / len(test.wanted.targets) > rival.logprob / len(test.rival.targets),
            "rank": wanted.rank,
            "prediction": prediction(model, wanted),
            "tokens": wanted.prediction,
        }

    return pd.DataFrame(map(row, tests))


def _loss(model: Model, texts: Sequence[Passage]) -> float:
    """In nats per predicted token."""
    outcomes = run(model, [Variant(text) for text in texts])
    return -sum(outcome.logprob for outcome in outcomes) / sum(len(text.answer) for text in texts)


def _written(model: Model, tests: Sequence[_Test], length: int) -> list[str]:
    """The prompt with the model's likeliest tokens in the answer's place."""
    prompts, vocabulary = [test.wanted for test in tests], model.vocabulary
    texts = [
        [*prompt.ids[: prompt.answer[0] + (not model.masked)], *ids, *prompt.ids[prompt.answer[-1] + 1 :]]
        for prompt, ids in zip(prompts, continuations(model, prompts, length), strict=True)
    ]
    return [
        vocabulary.text(ids[len(vocabulary.opening) : len(ids) - len(vocabulary.closing)]) for ids in texts
    ]
