"""A fact's peers: other subjects of the same kind that have other answers, such as Spain for France."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice

from ffnmem.engine.batches import run
from ffnmem.engine.decoding import continuations
from ffnmem.engine.variants import Variant
from ffnmem.facts.fact import Fact
from ffnmem.facts.phrases import changes_script
from ffnmem.facts.wording import is_chinese
from ffnmem.localise.controls import Controls, Pool, script_of
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, encode_fact, first_prompt, whole_text
from ffnmem.splitting import seed_for

MOST_PEERS, FEWEST_PEERS = 24, 3
# With fewer peers than this from the controls, more are sought.
_ENOUGH = 6
# The probability that a model must give its own answer about a subject for which no control has one.
_CONFIDENT = 0.15
# Sentences after which a model names more things of the subject's kind.
_LISTS = {
    "en": ["Examples include [X] and", "There are many, such as [X],", "They compared [X] with"],
    "zh": ["例如[X]和", "比如[X]、", "他们比较了[X]和"],
}
# Sentences in which any answer could follow.
_BARE = {
    "en": [
        "We spent the evening talking about",
        "The first word was",
        "She asked me about",
        "Next comes",
        "I often think of",
        "The article was about",
    ],
    "zh": [
        "我们整晚都在谈论",
        "纸上写的第一个词是",
        "她向我问起了",
        "接下来是",
        "我常常想起",
        "这篇文章讲的是",
    ],
}
_PROPOSALS, _NAME_TOKENS = 16, 6
_NAME = re.compile(r"[A-Z][\w'-]*(?: (?:of |the |de )?[A-Z][\w'-]*)*(?= ?[,.;:)]| [a-z(])")
_WORD = re.compile(r"[^\W_]+(?=\W)")


@dataclass(frozen=True)
class Peer:
    """Another subject and its answer. The `origin` of the answer is "controls" or "model"."""

    subject: str
    answer: str
    origin: str

    def asked(self, model: Model, wording: Prompt) -> Prompt:
        """The wording about this subject, with its own answer."""
        return first_prompt(model, wording.alone.with_answer(self.answer).with_subject(self.subject))


def peers(pool: Pool, wording: Prompt) -> list[Peer]:
    """The fact's peers, taken first from the controls that have the fact's relation.

    If those are too few, similar subjects are added, each with the answer that the model confidently gives
    for it. They come from other relations in which the controls have the fact's subject, or else the model
    proposes them. Peers with as many tokens as the fact's subject and answer come first, since they align
    exactly.
    """
    fact, model = wording.fact, pool.model
    if not wording.subject:
        return []
    others = islice(pool.related(fact)["same_relation"], 2 * MOST_PEERS)
    found = _encoded(model, wording, (Peer(o.subject, o.answer, "controls") for o in others if o.subject))
    for more in (
        lambda: pool.like_subjects(fact)[: 2 * MOST_PEERS],
        lambda: _in_parallel(model, wording) if model.masked else [],
        lambda: _proposed(pool, wording),
    ):
        if len(found) < _ENOUGH:
            taken = {peer.subject for peer in found}
            found |= _answered(pool, wording, [name for name in more() if name not in taken])

    def mismatch(peer: Peer) -> tuple[int, bool]:
        own = found[peer]
        return abs(len(own.subject) - len(wording.subject)), model.masked and len(own.answer) != len(
            wording.answer
        )

    return sorted(found, key=mismatch)[:MOST_PEERS]


def _encoded(model: Model, wording: Prompt, candidates: Iterable[Peer]) -> dict[Peer, Prompt]:
    """The peers that the model can read, one for each subject, and none whose name holds the fact's."""
    fact, found = wording.fact, {}
    for peer in {peer.subject: peer for peer in candidates}.values():
        with suppress(ValueError):
            prompt = peer.asked(model, wording)
            readable = model.vocabulary.unknown[0] not in [prompt.ids[p] for p in prompt.subject]
            if readable and str(fact.subject) not in peer.subject and fact.answer not in peer.subject:
                found[peer] = prompt
    return found


def _answered(pool: Pool, wording: Prompt, subjects: Sequence[str]) -> dict[Peer, Prompt]:
    """The subjects for which the model surely gives another answer, of the same form as the fact's."""
    model, answer = pool.model, wording.fact.answer
    asked = _encoded(model, wording, (Peer(subject, answer, "model") for subject in subjects))
    written = continuations(model, list(asked.values()), _NAME_TOKENS)
    candidates = []
    for peer, ids in zip(asked, written, strict=True):
        said = _name(model.vocabulary.text(ids), like=answer, whole=model.masked)
        if said and changes_script(said, like=answer):  # It may be the subject again, in other characters.
            continue
        if said and said not in peer.subject and said not in answer and answer not in said:
            candidates.append(replace(peer, answer=said))
    found = _encoded(model, wording, candidates)
    sure = [
        peer
        for peer, own in zip(found, pool.outcomes(list(found.values())), strict=True)
        if own.prob >= _CONFIDENT
    ]
    # What a model says of most subjects alike is a habit, and not an answer.
    counts = Counter(peer.answer for peer in sure)
    return {peer: found[peer] for peer in sure if counts[peer.answer] <= max(2, len(asked) // 3)}


def _in_parallel(model: Model, wording: Prompt) -> list[str]:
    """Names that a masked model puts in a second sentence, as in "Lisbon lies in Portugal. _ lies in _."."""
    ids, vocabulary, mask = wording.ids, model.vocabulary, wording.ids[wording.answer[0]]
    answer, opening = dict(zip(wording.answer, wording.targets, strict=True)), len(vocabulary.opening)
    stated = [answer.get(n, token) for n, token in enumerate(ids[: len(ids) - len(vocabulary.closing)])]
    blank = [mask if n in wording.subject else token for n, token in enumerate(ids)][opening:]
    if len(stated) + len(blank) > vocabulary.context:
        return []
    masks = tuple(len(stated) - opening + n for n in wording.subject)
    both = replace(wording, ids=(*stated, *blank), answer=masks, targets=(mask,) * len(masks))
    return _names(model, _likely_fills(model, [both]), str(wording.fact.subject))


def _proposed(pool: Pool, wording: Prompt) -> list[str]:
    """Names that the model lists beside the subject."""
    model, subject = pool.model, str(wording.fact.subject)
    quoted = "《[X]》" if f"《{subject}》" in wording.text else "[X]"
    lines = [
        line.replace("[X]", quoted) + quoted.partition("[")[0] for line in _LISTS[script_of(wording.fact)]
    ]
    if model.masked:
        lists = [Fact(f"{line}[Y]{quoted.partition(']')[2]}", subject, subject=subject) for line in lines]
        written = _likely_fills(model, [prompt for fact in lists for prompt in encode_fact(model, fact)])
    else:
        openings = [whole_text(model, line.replace("[X]", subject)) for line in lines]
        written = continuations(model, openings * _PROPOSALS, _NAME_TOKENS, seed=seed_for(pool.seed, subject))
    return _names(model, written, subject)


def _names(model: Model, written: list[list[int]], subject: str) -> list[str]:
    """The other names among some written tokens, the commonest first."""
    names = (_name(model.vocabulary.text(ids), like=subject, whole=model.masked) for ids in written)
    return [
        name
        for name, _ in Counter(names).most_common()
        if name and name not in subject and not changes_script(name, like=subject)
    ]


def _likely_fills(model: Model, prompts: list[Prompt]) -> list[list[int]]:
    """For each of the first mask's likeliest tokens, that token and the best fill of the other masks."""
    started, firsts = [], []
    for prompt, outcome in zip(
        prompts, run(model, list(map(Variant, prompts)), distribution=True), strict=True
    ):
        assert outcome.log_probs is not None
        at = prompt.answer[0]
        for token in outcome.log_probs[0].topk(_PROPOSALS).indices.tolist():
            ids = (*prompt.ids[:at], token, *prompt.ids[at + 1 :])
            started.append(replace(prompt, ids=ids, answer=prompt.answer[1:], targets=prompt.targets[1:]))
            firsts.append(token)
    return [[first, *rest] for first, rest in zip(firsts, continuations(model, started, 1), strict=True)]


def _name(text: str, *, like: str, whole: bool) -> str | None:
    """The name or word that opens a text, if it has the script and the case of `like`."""
    text = text.strip() + "." * whole
    found = (_NAME if like[0].isupper() else _WORD).match(text)
    if not found or is_chinese(found[0]) != is_chinese(like) or found[0].isdigit() != like.isdigit():
        return None
    return None if whole and found.end() < len(text) - 1 else found[0]


def controls_for(pool: Pool, wordings: Sequence[Prompt], others: Sequence[Peer]) -> Controls:
    """The pool's controls for a fact. Where it lacks some of a kind, made-up prompts stand in."""
    model, fact = pool.model, wordings[0].fact
    found, made = pool.controls(fact), {}
    if "same_relation" not in found:
        pairs = zip(others, cycle(prompt for prompt in wordings if prompt.subject))
        made["other_subject"] = [
            p for peer, wording in pairs for p in _encoded(model, wording, [peer]).values()
        ]
    if len({prompt.fact.id for prompt in found.get("same_answer", ())}) < FEWEST_PEERS:
        made["bare_answer"] = [
            p for line in _BARE[script_of(fact)] for p in pool.wordings(Fact(line, fact.answer))
        ]
    return found | {kind: prompts for kind, prompts in made.items() if prompts}
