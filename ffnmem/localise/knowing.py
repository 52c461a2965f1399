"""Which facts a model knows."""

import logging
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from ffnmem.engine.batches import run
from ffnmem.engine.results import answer_columns, prediction, prompt_table
from ffnmem.engine.variants import Outcome, Variant
from ffnmem.facts.fact import Facts, as_facts
from ffnmem.facts.phrases import is_content, shape_of
from ffnmem.facts.wording import is_chinese
from ffnmem.interventions.saying import as_written
from ffnmem.localise.controls import Pool, control_facts, settle_controls
from ffnmem.localise.rules import LIMITS
from ffnmem.model.chat import fetch_replies
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, encode, encode_fact
from ffnmem.model.scope import isolated
from ffnmem.splitting import splits
from ffnmem.statistics import interval

# An answer's tokens must, on average, be this likely and this many times likelier than a blind guess.
_LEAST_PROB, _TIMES_CHANCE = 0.01, 100
# These bound the work for one fact, however many facts share its relation: the other subjects that it is
# asked of, the answers that are screened in its own prompt, and those of them that get a pass of their own.
_OTHER_SUBJECTS, _CANDIDATES, _RIVALS = 8, 200, 4
_AT_A_TIME = 64


@splits(prepare=settle_controls)
@isolated
def knows(model: Model, facts: Facts, *, controls: Facts | None = None) -> pd.DataFrame:
    """Test which facts the model knows. Each fact gets one row, from its first usable prompt.

    A fact is `known` when two things hold. First, its answer is `likely`: far more probable than a blind
    guess, and either `correct` or ahead of its rivals. The rivals are the relation's other answers with the
    same number of tokens. If there are none, any token that could be an answer is a rival. `beaten_by` names
    a rival that is ahead. `may_be_right` is True if that rival is only such a token, so that no control fact
    shows it to be wrong.

    Second, the subject must be what makes the answer likely. `gain` is the answer's log-probability minus its
    mean log-probability with up to eight other subjects in the prompt, and the 95% interval of `gain` must
    start above log 2. Where there are no other subjects to try, the answer must be correct.

    The relation's other facts are those in `controls`, by default the facts given and the bundled ones.
    `copyable` marks an answer that appears in the prompt or overlaps the subject, as in Mexico → Mexico City.
    """
    facts = list(dict.fromkeys(as_facts(facts)))
    fetch_replies(model, facts)
    prompts = [p for fact in facts for p in encode_fact(model, fact)[:1]] or encode(model, facts)
    if skipped := len(facts) - len(prompts):
        logging.getLogger("ffnmem").warning(
            "Skipped %d facts whose every wording has its answer first.", skipped
        )
    pool = Pool(model, control_facts(facts, controls), seed=0)
    blocks = (prompts[start : start + _AT_A_TIME] for start in range(0, len(prompts), _AT_A_TIME))
    return pd.concat([knowledge(pool, block) for block in blocks], ignore_index=True)


def knowledge(pool: Pool, prompts: Sequence[Prompt], subjects: Sequence[Sequence[str]] = ()) -> pd.DataFrame:
    """The rows of `knows`. `subjects` gives each prompt's other subjects, in place of its relation's."""
    model = pool.model
    own = as_written(model, prompts, run(model, list(map(Variant, prompts)), ranks=True, distribution=True))
    contests = [_contest(pool, *pair) for pair in zip(prompts, own, strict=True)]
    names = subjects or [_other_subjects(pool, prompt) for prompt in prompts]
    swapped = [
        [] if c.lost else _asked_of(model, p, n) for p, n, c in zip(prompts, names, contests, strict=True)
    ]
    others = [prompt for listed in (*(c.to_score for c in contests), *swapped) for prompt in listed]
    logprob = {
        p: outcome.logprob for p, outcome in zip(others, run(model, list(map(Variant, others))), strict=True)
    }
    rows = []
    for outcome, contest, asked in zip(own, contests, swapped, strict=True):
        ahead = (_text(model, p.targets) for p in contest.to_score if logprob[p] >= outcome.logprob)
        beaten_by = next(ahead, contest.beaten_by)
        likely = not (contest.lost or beaten_by)
        gain = interval([outcome.logprob - logprob[prompt] for prompt in asked])
        caused = gain[1] > LIMITS.gain if len(asked) > 1 else outcome.rank == 1
        rows.append((outcome.rank == 1, likely and caused, likely, beaten_by, contest.may_be_right, *gain))
    columns = ["correct", "known", "likely", "beaten_by", "may_be_right", "gain", "gain_low", "gain_high"]
    judged = pd.DataFrame(rows, columns=columns)
    judged.insert(2, "copyable", list(map(copyable, prompts)))
    answers = [prompt.fact.answer for prompt in prompts]
    return prompt_table(prompts, answer=answers, **answer_columns(model, prompts, own)).join(judged)


def copyable(prompt: Prompt) -> bool:
    """Whether the answer stands anywhere in the input as a whole word, or overlaps the subject."""
    fact, text = prompt.fact, prompt.sentence.casefold()
    subject = (fact.subject or "").casefold()
    for answer in map(str.casefold, (fact.answer, *fact.aliases)):
        words = (
            answer in text
            if is_chinese(answer)
            else re.search(rf"(?<![a-z0-9]){re.escape(answer)}(?![a-z0-9])", text)
        )
        if words or (subject and (answer in subject or subject in answer)):
            return True
    return False


class _Contest(NamedTuple):
    """The result of comparing an answer with its rivals, as far as the fact's own forward pass decides it.

    `lost` is True if the answer is too improbable, or is behind the rival `beaten_by`. `to_score` holds the
    rivals that may be ahead and need a forward pass of their own.
    """

    lost: bool = False
    beaten_by: str = ""
    to_score: Sequence[Prompt] = ()
    may_be_right: bool = False


def _contest(pool: Pool, prompt: Prompt, outcome: Outcome) -> _Contest:
    model, count = pool.model, len(prompt.targets)
    least = min(max(_LEAST_PROB, _TIMES_CHANCE / len(model.vocabulary.tokenizer)), 0.5)
    if outcome.logprob < count * math.log(least) or outcome.log_probs is None:
        return _Contest(lost=True)
    if outcome.rank == 1:
        return _Contest()
    log_probs = outcome.log_probs.cpu().numpy()
    others = islice(pool.related(prompt.fact)["same_relation"], _CANDIDATES)
    spelt = (pool.answer_tokens(other) for other in others)
    if not (answers := sorted({tokens for tokens in spelt if len(tokens) == count})):
        joint = model.masked and count > 1  # Masks' top tokens may spell what the model would never write.
        preferred = prediction(model, outcome) if joint else _preferred(model, prompt, log_probs)
        return _Contest(bool(preferred), preferred, may_be_right=bool(preferred))
    # A causal model's later tokens depend on the rival's own first, which here gives only an upper bound.
    by_token = log_probs[np.arange(count), answers]
    exact = model.masked or count == 1
    bounds = by_token.sum(1) if exact else by_token[:, 0]
    ahead = [answers[n] for n in np.argsort(-bounds, kind="stable")[:_RIVALS] if bounds[n] >= outcome.logprob]
    if exact:
        return _Contest(True, _text(model, ahead[0])) if ahead else _Contest()
    start = prompt.ids[: prompt.answer[0] + 1]
    return _Contest(to_score=[replace(prompt, ids=start + own[:-1], targets=own) for own in ahead])


def _preferred(model: Model, prompt: Prompt, log_probs: Float[np.ndarray, "answer vocabulary"]) -> str:
    """The start of another answer that the model ranks higher, or "". A "the" or "," is no answer."""
    shape, aliases = shape_of(prompt.fact.answer), prompt.fact.aliases
    for n, (row, target) in enumerate(zip(log_probs, prompt.targets, strict=True)):
        for token in sorted(np.flatnonzero(row > row[target]).tolist(), key=lambda token: -row[token]):
            text = _text(model, (*prompt.targets[:n], token))
            if text and any(alias.startswith(text) for alias in aliases):
                continue
            if n or "\ufffd" in text or (is_content(text) and shape_of(text) == shape):
                return text
    return ""


def _text(model: Model, tokens: Sequence[int]) -> str:
    return model.vocabulary.text(tokens).strip()


def _other_subjects(pool: Pool, prompt: Prompt) -> list[str]:
    others = islice(pool.related(prompt.fact)["same_relation"], 2 * _OTHER_SUBJECTS)
    return list(dict.fromkeys(other.subject for other in others if other.subject))[:_OTHER_SUBJECTS]


def _asked_of(model: Model, prompt: Prompt, subjects: Sequence[str]) -> list[Prompt]:
    asked: list[Prompt] = []
    for subject in subjects if prompt.subject else ():
        with suppress(ValueError):  # a longer subject may not fit
            asked += encode_fact(model, replace(prompt.alone, against=None).with_subject(subject))
    return asked
