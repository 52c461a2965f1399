"""Text to tokens: the one place that turns a fact, or ordinary text, into a model's input."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import Self

from jaxtyping import Float
from torch import Tensor

from ffnmem.facts.fact import Fact, Facts, as_facts, skipped_prompts
from ffnmem.facts.replies import Reply
from ffnmem.facts.wording import ANSWER_FIRST, Characters, fill, fill_subject, is_question, mentions
from ffnmem.model.chat import fetch_replies, in_reply, reply_to
from ffnmem.model.language_model import Model, checked
from ffnmem.model.places import At, Span, as_place
from ffnmem.validation import NothingToRun

# No tokenizer packs this many characters into its average token, so such a text needn't be tokenised.
_MOST_CHARACTERS_PER_TOKEN = 100
_MASK_EVERY = 7

logger = logging.getLogger("ffnmem")


@dataclass(frozen=True, eq=False, kw_only=True)
class Passage:
    """A model's input. The positions in `answer` are to predict the tokens in `targets`.

    `tokens` labels each position with the characters it covers; the bytes of one character share its label.
    `spans` gives the characters of `sentence` that each position of `body` covers. The other positions are
    special tokens. `noise` is added to the word embeddings. `lead` counts tokens that `with_sink` has added.
    `subject` holds the positions of every mention of the subject.

    `others` holds the same input with each of the answer's aliases. If the answer has a rival, `contested` is
    True, and the input with the rival comes last. `sides` lists this passage and then its `others`. A copy
    made by `dataclasses.replace` has no `others`.
    """

    ids: tuple[int, ...]
    tokens: tuple[str, ...]
    answer: tuple[int, ...] = ()
    targets: tuple[int, ...] = ()
    subject: tuple[int, ...] = ()
    sentence: str = ""
    body: range = range(0)
    spans: tuple[Characters, ...] = ()
    noise: Float[Tensor, "position model"] | None = None
    lead: int = 0
    others: tuple[Self, ...] = field(default=(), init=False)
    contested: bool = field(default=False, init=False)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def sides(self) -> tuple[Self, ...]:
        return (self, *self.others)

    @property
    def mentions(self) -> list[tuple[int, ...]]:
        """The positions of each mention of the subject."""
        runs = groupby(enumerate(self.subject), key=lambda pair: pair[1] - pair[0])
        return [tuple(position for _, position in run) for _, run in runs]

    @property
    def last_mention(self) -> tuple[int, ...]:
        """The subject's last mention before the answer or, if there is none, its first after it."""
        earlier = [own for own in self.mentions if not self.answer or own[0] <= self.answer[0]]
        return (earlier[-1:] or self.mentions or [()])[0]

    def beside(self, others: Iterable[Self], contested: bool) -> Self:
        vars(self).update(others=tuple(others), contested=contested)
        return self

    def positions(self, at: At) -> tuple[int, ...]:
        """The positions that `at` names. Ordinary text may have none, where a `Prompt` refuses."""
        at = as_place(at)
        if isinstance(at, tuple):
            return tuple(position + self.lead for position in at if position + self.lead < len(self))
        if isinstance(at, Span):
            return self.covering(mentions(self.sentence, at.text.strip()))
        if at in ("all", "others"):
            return tuple(p for p in range(len(self)) if at == "all" or p not in self.subject)
        if at == "subject_last":
            return self.last_mention[-1:]
        return self.answer if at == "answer" else self.subject

    def covering(self, stretches: Iterable[Characters]) -> tuple[int, ...]:
        """The positions whose characters overlap any of the stretches of `sentence`."""
        own = list(zip(self.body, self.spans, strict=True))
        return tuple(sorted({p for a, b in stretches for p, (first, last) in own if last > a and first < b}))

    def with_sink(self, token: int) -> Self:
        """The same input after one more token, on which a causal model can rest its attention."""
        return replace(
            self,
            ids=(token, *self.ids),
            tokens=("", *self.tokens),
            answer=tuple(position + 1 for position in self.answer),
            subject=tuple(position + 1 for position in self.subject),
            body=range(self.body.start + 1, self.body.stop + 1),
            lead=self.lead + 1,
        ).beside((other.with_sink(token) for other in self.others), self.contested)


@dataclass(frozen=True, eq=False, kw_only=True)
class Prompt(Passage):
    """One wording of a fact: `text` is `fact.prompts[wording]`. The answer is blanked out of `sentence`.

    For a question, `reply_start` is the index in `sentence` at which the model's reply begins.
    """

    fact: Fact
    wording: int
    text: str
    reply_start: int | None = None

    @property
    def alone(self) -> Fact:
        """The fact in this wording only, under the same id."""
        typed = (self.fact.prompt, *self.fact.paraphrases)[self.wording]
        return replace(self.fact, prompt=typed, paraphrases=(), id=str(self.fact.id))

    def positions(self, at: At) -> tuple[int, ...]:
        found = super().positions(at := as_place(at))
        if isinstance(at, tuple) and len(found) < len(at):
            last = len(self) - self.lead - 1
            raise ValueError(f"A position of {self.text!r} must be from 0 to {last}, not {at[-1]}.")
        if isinstance(at, Span) and not found:
            raise ValueError(f"{at.text!r} is not in what the model reads of {self.text!r}.")
        if at in ("subject", "subject_last", "others") and not self.subject:
            if self.fact.subject is None:
                raise ValueError(f"at={at!r} needs a subject, and {self.text!r} has none. Give it subject=.")
            raise ValueError(f"The subject {self.fact.subject!r} is not in the prompt {self.text!r}.")
        return found


def encode(model: Model, facts: Facts) -> list[Prompt]:
    """Every prompt of the facts that the model can use, in order. Says how many were skipped."""
    facts = as_facts(facts)
    fetch_replies(checked(model), facts)
    prompts = [prompt for fact in facts for prompt in encode_fact(model, fact)]
    if not prompts:
        raise NothingToRun(f"No prompt is usable, {facts[0].prompts[0]!r} for one: {ANSWER_FIRST}.")
    if len(prompts) < sum(1 + len(fact.paraphrases) for fact in facts):
        logger.warning(skipped_prompts(facts), extra={"skipped_prompts": True})
    if blind := [prompt for prompt in prompts if _unread(model, prompt)]:
        words = "".join(blind[0].tokens[position] for position in _unread(model, blind[0]))
        logger.warning(
            "%d of %d prompts hold text outside %s's vocabulary, read as %s: %.40r in %.80r for one.",
            *(len(blind), len(prompts), model.name, model.vocabulary.unknown[1], words, blind[0].text),
        )
    replies = [(p, own_reply(model, p)) for p in prompts if p.fact.reply is None]
    if silent := [
        (prompt.text[:80], reply.text[:80]) for prompt, reply in replies if reply and not reply.said
    ]:
        logger.warning(
            "%s refuses or gives no answer to %d of %d prompts, which are scored at the start of the reply: "
            "%r gets %r for one. Try another system= prompt, or start the reply with a fact's reply=.",
            *(model.name, len(silent), len(prompts), *silent[0]),
        )
    return prompts


def first_prompt(model: Model, fact: Fact) -> Prompt:
    """The first wording that the model can use."""
    return (encode_fact(model, fact) or encode(model, fact))[0]


def own_reply(model: Model, prompt: Prompt) -> Reply | None:
    """The unchanged model's reply to the prompt's question, or None if the prompt has no reply of its own.

    A statement has none, and a masked model gives none. A question with a swapped subject or an added lead-in
    has none either, because it is scored inside the reply to the original question.
    """
    fact, origin = prompt.fact, prompt.fact.first_asked
    if (
        prompt.reply_start is None
        or model.masked
        or origin.lead_in
        or origin.subject not in (None, fact.subject)
    ):
        return None
    reply = reply_to(model, fact, (fact.prompt, *fact.paraphrases)[prompt.wording])
    right = reply.said.casefold() in map(str.casefold, (fact.answer, *fact.aliases))
    return replace(reply, kind="right" if right else "other") if reply.said else reply


def check_subject(model: Model, prompt: Prompt) -> None:
    """Refuse a subject of which the model reads nothing: no fact about it can be stored."""
    if prompt.subject and set(prompt.subject) <= set(_unread(model, prompt)):
        raise ValueError(f"The subject {prompt.fact.subject!r} is not in {model.name}'s vocabulary.")


def _unread(model: Model, prompt: Prompt) -> list[int]:
    """The positions whose text became the unknown token. GPT-2's is also its BOS."""
    unknown, name = model.vocabulary.unknown
    return [n for n, token in enumerate(prompt.ids) if token == unknown and prompt.tokens[n] != name]


def encode_fact(model: Model, fact: Fact) -> list[Prompt]:
    """The fact's usable prompts, which may be none."""
    fetch_replies(checked(model), [fact])
    prompts = []
    for wording in range(1 + len(fact.paraphrases)):
        if prompt := _encode(model, fact, wording):
            prompt = _with_others(model, prompt) if fact.aliases or fact.against else prompt
            for intervention in model.in_force:
                prompt = intervention.prepare(model, prompt)
            prompts.append(prompt)
    return prompts


def _with_others(model: Model, prompt: Prompt) -> Prompt:
    """Add the aliases that the model can spell, and the rival. Each path through the tokens counts once."""
    fact = prompt.fact

    def asking(answer: str) -> Prompt:
        other = _encode(model, replace(fact.with_answer(answer), id=str(fact.id)), prompt.wording)
        assert other is not None
        return other

    answers = {prompt.targets: prompt}
    for alias in fact.aliases:
        with suppress(ValueError):
            other = asking(alias)
            answers.setdefault(other.targets, other)
    if not model.masked:  # "United States of America" is among the ways to go on from "United States".
        answers = {t: p for t, p in answers.items() if not any(t[:n] in answers for n in range(len(t)))}
    first, *aliases = answers.values()
    rival = [] if fact.against is None else [asking(fact.against)]
    return replace(first, fact=fact).beside([*aliases, *rival], bool(rival))


def _encode(model: Model, fact: Fact, wording: int) -> Prompt | None:
    """None if the model can't use the wording."""
    typed = (fact.prompt, *fact.paraphrases)[wording]
    shown, reply_start = fill_subject(typed, fact.subject), None
    if is_question(typed):
        sentence, reply_start = in_reply(model, fact, typed)
    else:
        sentence = fill(typed, fact.answer, fact.subject)
    if sentence.answer_first and not model.masked:
        return None
    vocabulary, tokenizer = model.vocabulary, model.vocabulary.tokenizer
    start, end = sentence.answer
    text = sentence.ended if model.masked else sentence.text[:end]
    too_long = f"The prompt {shown[:40]!r}… is past the limit of {model.name}, {vocabulary.context} tokens."
    if len(text) > _MOST_CHARACTERS_PER_TOKEN * vocabulary.context:
        raise ValueError(too_long)
    start = len(text[:start].rstrip(" "))  # the space before an answer belongs to its first token
    ids, spans = vocabulary.split_at(text, start, end)

    answer = [i for i, (first, last) in enumerate(spans) if last > start and first < end]
    targets = tuple(ids[i] for i in answer)
    unknown, name = vocabulary.unknown
    if not targets or (unknown in targets and name not in fact.answer):
        became = name if targets else "no token"
        raise ValueError(
            f"The answer {fact.answer!r} is not in {model.name}'s vocabulary: it becomes {became}."
        )
    tokens = [text[first:last] for first, last in spans]
    subject = [
        i for a, b in sentence.subjects for i, (first, last) in enumerate(spans) if last > a and first < b
    ]

    if model.masked:
        for i in answer:
            ids[i], tokens[i] = tokenizer.mask_token_id, tokenizer.mask_token
    else:
        ids, tokens, answer = ids[:-1], tokens[:-1], [i - 1 for i in answer]
    templated = reply_start is not None and vocabulary.template  # which brings its own special tokens
    framed, labels, offset = (tuple(ids), tuple(tokens), 0) if templated else vocabulary.framed(ids, tokens)
    if len(framed) > vocabulary.context:
        raise ValueError(too_long)
    if answer[0] + offset < 0:
        raise ValueError(f"The prompt {shown!r} has no token before its answer.")
    return Prompt(
        ids=framed,
        tokens=labels,
        answer=tuple(i + offset for i in answer),
        targets=targets,
        fact=fact,
        wording=wording,
        text=shown,
        reply_start=reply_start,
        subject=tuple(i + offset for i in sorted(set(subject))),
        sentence=text[:start] + "\0" * (end - start) + text[end:],
        body=range(offset, offset + len(ids)),
        spans=tuple(spans[: len(ids)]),
    )


def whole_text(model: Model, text: str) -> Passage:
    """A text as one input."""
    inputs = list(islice(excerpts(model, [text]), 2))
    if len(inputs) > 1:
        raise ValueError(
            f"{text[:40]!r}… is past the limit of {model.name}, {model.vocabulary.context} tokens."
        )
    if not inputs:
        raise ValueError(f"{text!r:.80} holds nothing that is in {model.name}'s vocabulary.")
    return inputs[0]


def excerpts(
    model: Model, texts: Iterable[str], *, length: int | None = None, overlap: int = 0, predict: bool = False
) -> Iterator[Passage]:
    """Each text on its own and to its end, cut into inputs of at most `length` tokens.

    An input repeats up to `overlap` tokens of the one before, ahead of its own `body`.
    With `predict` the inputs have targets, so that their log-probability measures the loss on the text:
    every next token for a causal model, and every seventh token, masked, for a masked one.
    """
    vocabulary = model.vocabulary
    room = min(length or vocabulary.context, vocabulary.context)
    room -= len(vocabulary.opening) + len(vocabulary.closing)
    for text in texts:
        all_ids, all_spans = vocabulary.split(text)
        start = 0
        while start < len(all_ids):
            lead = min(start, overlap, room // 2)
            window = slice(start - lead, start - lead + room)
            tokens = [text[first:last] for first, last in all_spans[window]]
            ids, labels, offset = vocabulary.framed(all_ids[window], tokens)
            spans, start = tuple(all_spans[start : window.stop]), window.stop
            body = range(offset + lead, offset + lead + len(spans))
            answer: tuple[int, ...] = ()
            if predict:
                answer = tuple(
                    body[_MASK_EVERY // 2 :: _MASK_EVERY]
                    if model.masked
                    else range(max(body.start - 1, 0), len(ids) - 1)
                )
            targets = tuple(ids[i if model.masked else i + 1] for i in answer)
            if model.masked and answer:
                hidden, mask = set(answer), vocabulary.tokenizer.mask_token_id
                ids = tuple(mask if i in hidden else token for i, token in enumerate(ids))
            yield Passage(
                ids=ids, tokens=labels, answer=answer, targets=targets, sentence=text, body=body, spans=spans
            )
