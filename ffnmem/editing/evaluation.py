"""One evaluation for every edit: did it take, does it generalise, and what else did it change?"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd

from ffnmem.editing.edits import Edit, updated
from ffnmem.editing.generated import Said, judge
from ffnmem.editing.methods import Options, edits
from ffnmem.editing.metrics import Evaluation
from ffnmem.editing.neighbors import Neighbors
from ffnmem.editing.training_prompts import Rewrites, as_rewrites
from ffnmem.engine.batches import run
from ffnmem.engine.decoding import continuations
from ffnmem.engine.reading import ranked_answers
from ffnmem.engine.results import prediction, prompt_table
from ffnmem.engine.variants import Variant
from ffnmem.facts.corpus import Corpus, bundled_corpus, read_corpus
from ffnmem.facts.fact import Fact, Facts
from ffnmem.facts.rewrite import Rewrite
from ffnmem.facts.wording import language_of
from ffnmem.interventions.generation import reply_opening
from ffnmem.model.chat import fetch_replies
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Passage, Prompt, encode, encode_fact, excerpts, first_prompt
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
    model: Model,
    edit: Edit,
    rewrites: Rewrites | None = None,
    *,
    corpus: Corpus | None = None,
    generate: int = 20,
    controls: Facts | None = None,
) -> Evaluation:
    """Compare what the model says before and after the edit: on rewrites, neighbours and other text.

    `rewrites` defaults to all the edit's rewrites. If only some are given, the edit's other rewrites are
    scored too, but only on their own prompts. A rewrite with no paraphrases or no neighbours gets some from
    `controls`, by default the bundled facts. These come from the held-out half of the controls, which ROME
    and MEMIT never use.

    The loss is measured on `corpus`, by default the package's own text in the rewrites' languages. `generate`
    is how many tokens a causal model writes for the table `texts`; a masked model fills in the answer. With
    `generate=0` that table is empty.
    """
    if not isinstance(edit, Edit):
        raise ValueError(f"Expected an Edit, as edit and erase return, not {edit!r:.80}.")
    edit.check(model)
    if rewrites is None and not edit.rewrites:
        raise ValueError("This edit doesn't record any rewrites, so give those to evaluate it on.")
    group = as_rewrites(edit.rewrites if rewrites is None else rewrites)
    return next(_evaluations(model, [edit], [group], corpus, generate, controls))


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
    controls: Facts | None = None,
    **settings: float,
) -> Evaluation:
    """`edit` the unedited model for each item on its own, and evaluate it. An item is a rewrite or a list.

    The loss is measured on `held_out`, which `evaluate_edit` calls `corpus`.
    """
    items = as_list(rewrites)
    groups = [as_rewrites(item) for item in items or [items]]
    options = Options(method, layers, corpus, seed, neurons, corpus_tokens, controls, settings)
    made = edits(model, groups, options)
    return concatenate(list(_evaluations(model, made, groups, held_out, generate, options.controls)))


def _evaluations(
    model: Model,
    made: Iterable[Edit],
    groups: list[list[Rewrite]],
    corpus: Corpus | None,
    generate: int,
    controls: Facts | None,
) -> Iterator[Evaluation]:
    check_count("generate", generate, minimum=0)
    given = None if corpus is None else tuple(read_corpus(corpus))
    encode(model, [rewrite.fact for group in groups for rewrite in group])  # says how many are skipped
    unedited: dict[tuple[str, ...], float] = {}
    for edit, group in zip(made, groups, strict=True):
        tests = _all_tests(model, edit, group, controls)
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
        prompts["earlier"] = prompts["fact"].isin(edit.taken) & prompts["kind"].isin(["rewrite", "earlier"])
        for column in before:
            prompts[f"{column}_before"], prompts[f"{column}_after"] = before[column], after[column]
        prompts["changed"] = prompts.pop("tokens_before") != prompts.pop("tokens_after")
        # A test whose own answer is the new one has no rival. A neighbour must then keep its top answer, and
        # an inserted answer or a consequence of the edit succeeds only as the top one.
        alike = pd.Series([test.wanted.fact.answer == test.rival.fact.answer for test in tests])
        prompts.loc[alike, "success_before"] = True
        prompts.loc[alike, "success_after"] = ~prompts["changed"] | (prompts["rank_after"] == 1)
        unrivalled = alike & (prompts["kind"] != "neighbor")
        for when in ("before", "after"):
            prompts.loc[unrivalled, f"success_{when}"] = prompts[f"rank_{when}"] == 1
            prompts.loc[unrivalled, f"rival_prob_{when}"] = float("nan")
            prompts.loc[alike, f"rival_generated_{when}"] = False
        losses = {"edit": name, "facts": len(group), "loss_before": unedited[texts], "loss_after": loss}
        yield Evaluation(
            prompts,
            pd.DataFrame([losses]),
            _keyed(own, name, before=_written(model, own, generate), after=written),
        )


def _all_tests(model: Model, edit: Edit, group: Sequence[Rewrite], controls: Facts | None) -> list[_Test]:
    """The rewrites' tests, each consequence once for its case, and the edit's other facts' prompts."""
    neighbors = Neighbors(model, [*edit.rewrites, *group], controls, held_out=True)
    rewrites = [neighbors.completed(rewrite) for rewrite in group]
    following = {(r.case or r.fact.id, fact): r for r in reversed(rewrites) for fact in r.portability}
    given = {(rewrite.fact.prompts[0], rewrite.new_answer) for rewrite in group}
    earlier = [r for r in edit.rewrites if (r.fact.prompts[0], r.new_answer) not in given]
    fetch_replies(model, (fact for r in rewrites for fact in (*r.neighbors, *r.portability)))
    fetch_replies(model, (rewrite.fact for rewrite in earlier))
    tests = [test for rewrite in rewrites for test in _tests(model, rewrite)]
    for (_, fact), rewrite in reversed(following.items()):
        tests += [_Test(rewrite, _kind_of(fact), prompt, prompt) for prompt in _readable(model, fact)]
    for r in earlier:
        tests.append(_Test(r, "earlier", first_prompt(model, r.new_fact), first_prompt(model, r.fact)))
    return tests


def _kind_of(consequence: Fact) -> str:
    relation = (consequence.relation or "").casefold()
    return "reversed" if "revers" in relation else "multi_hop" if "hop" in relation else "portability"


def _readable(model: Model, fact: Fact) -> list[Prompt]:
    """A consequence that the model can't spell is left out: one such shouldn't stop a whole evaluation."""
    with suppress(ValueError):
        return encode_fact(model, fact)
    return []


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

    said = judge(model, [(test.wanted, test.rival) for test in tests], [found[test.wanted] for test in tests])

    def row(test: _Test, own: Said) -> dict[str, object]:
        wanted, rival = found[test.wanted], found[test.rival]
        return {
            "text": own.text,
            "generated": own.wanted,
            "rival_generated": own.rival,
            "prob": wanted.prob,
            "rival_prob": rival.prob,
            "success": wanted.logprob / len(test.wanted.targets) > rival.logprob / len(test.rival.targets),
            "rank": wanted.rank,
            "prediction": prediction(model, wanted),
            "tokens": wanted.prediction,
        }

    return pd.DataFrame(map(row, tests, said))


def _loss(model: Model, texts: Sequence[Passage]) -> float:
    """In nats per predicted token."""
    outcomes = run(model, [Variant(text) for text in texts])
    return -sum(outcome.logprob for outcome in outcomes) / sum(len(text.answer) for text in texts)


def _written(model: Model, tests: Sequence[_Test], length: int) -> list[str]:
    """The prompt with the model's likeliest tokens in the answer's place, or a question with its reply."""
    prompts, vocabulary = (
        [reply_opening(model, test.wanted, kept=False)[0] for test in tests],
        model.vocabulary,
    )
    ends = [prompt.answer[-1] + 1 if model.masked else len(prompt) for prompt in prompts]
    texts = [
        [*prompt.ids[: prompt.answer[0] + (not model.masked)], *ids, *prompt.ids[end:]]
        for prompt, end, ids in zip(prompts, ends, continuations(model, prompts, length), strict=True)
    ]
    return [
        vocabulary.text(ids[len(vocabulary.opening) : len(ids) - len(vocabulary.closing)]) for ids in texts
    ]
