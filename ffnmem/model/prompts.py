"""Text to tokens: the one place that turns a fact, or ordinary text, into a model's input."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, get_args

from jaxtyping import Float
from torch import Tensor

from ffnmem.facts.fact import Fact, Facts, as_facts, skipped_prompts
from ffnmem.facts.wording import ANSWER_FIRST, Sentence, Span, fill
from ffnmem.model.language_model import Model
from ffnmem.model.vocabulary import Vocabulary
from ffnmem.validation import NothingToRun, check_choice

At = Literal["answer", "subject", "subject_last", "all"]

# No tokenizer packs this many characters into its average token, so such a text needn't be tokenised.
_MOST_CHARACTERS_PER_TOKEN = 100
_MASK_EVERY = 7

logger = logging.getLogger("ffnmem")


@dataclass(frozen=True, eq=False, kw_only=True)
class Passage:
    """A model's input. The positions in `answer` are to predict the tokens in `targets`.

    `tokens` labels each position with the characters it covers; the bytes of one character share its label.
    `noise` is added to the word embeddings.
    """

    ids: tuple[int, ...]
    tokens: tuple[str, ...]
    answer: tuple[int, ...] = ()
    targets: tuple[int, ...] = ()
    noise: Float[Tensor, "position model"] | None = None

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, eq=False, kw_only=True)
class Prompt(Passage):
    """One wording of a fact: `text` is `fact.prompts[wording]`."""

    fact: Fact
    wording: int
    text: str
    subject: tuple[int, ...]

    @property
    def alone(self) -> Fact:
        """The fact in this wording only, under the same id."""
        typed = (self.fact.prompt, *self.fact.paraphrases)[self.wording]
        return replace(self.fact, prompt=typed, paraphrases=(), id=str(self.fact.id))

    def positions(self, at: At) -> tuple[int, ...]:
        check_choice("at", at, get_args(At))
        if at == "answer":
            return self.answer
        if at == "all":
            return tuple(range(len(self)))
        if self.fact.subject is None:
            raise ValueError(f"at={at!r} needs a subject, and {self.text!r} has none. Give it subject=.")
        if not self.subject:
            raise ValueError(f"The subject {self.fact.subject!r} is not in the prompt {self.text!r}.")
        return self.subject if at == "subject" else self.subject[-1:]


@dataclass(frozen=True, eq=False, kw_only=True)
class Excerpt(Passage):
    """A stretch of ordinary text. `body` is its own positions, and `spans` their characters in `text`."""

    text: str
    body: range
    spans: tuple[Span, ...]


def encode(model: Model, facts: Facts) -> list[Prompt]:
    """Every prompt of the facts that the model can use, in order. Says how many were skipped."""
    facts = as_facts(facts)
    prompts = [prompt for fact in facts for prompt in encode_fact(model, fact)]
    if not prompts:
        raise NothingToRun(f"No prompt is usable, {facts[0].prompts[0]!r} for one: {ANSWER_FIRST}.")
    if len(prompts) < sum(1 + len(fact.paraphrases) for fact in facts):
        logger.warning(skipped_prompts(facts), extra={"skipped_prompts": True})
    if blind := [prompt for prompt in prompts if _unread(model, prompt)]:
        words = "".join(blind[0].tokens[position] for position in _unread(model, blind[0]))
        logger.warning(
            f"{len(blind)} of {len(prompts)} prompts hold text outside {model.name}'s vocabulary, which it "
            f"reads as {model.vocabulary.unknown[1]}: {words!r:.40} in {blind[0].text!r:.80} for one."
        )
    return prompts


def first_prompt(model: Model, fact: Fact) -> Prompt:
    """The first wording that the model can use."""
    return (encode_fact(model, fact) or encode(model, fact))[0]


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
    if not isinstance(model, Model):
        raise ValueError(f"Expected a model from load_model, not {model!r:.80}.")
    sentences = (fill(prompt, fact.answer, fact.subject) for prompt in (fact.prompt, *fact.paraphrases))
    return [
        _encode(model, fact, wording, text, sentence)
        for wording, (text, sentence) in enumerate(zip(fact.prompts, sentences, strict=True))
        if model.masked or not sentence.answer_first
    ]


def _encode(model: Model, fact: Fact, wording: int, shown: str, sentence: Sentence) -> Prompt:
    vocabulary, tokenizer = model.vocabulary, model.vocabulary.tokenizer
    start, end = sentence.answer
    text = sentence.ended if model.masked else sentence.text[:end]
    too_long = f"The prompt {shown[:40]!r}… is past the limit of {model.name}, {vocabulary.context} tokens."
    if len(text) > _MOST_CHARACTERS_PER_TOKEN * vocabulary.context:
        raise ValueError(too_long)
    start = len(text[:start].rstrip(" "))  # the space before an answer belongs to its first token
    ids, spans = _split_at(vocabulary, text, start, end)

    answer = [i for i, (first, last) in enumerate(spans) if last > start and first < end]
    targets = tuple(ids[i] for i in answer)
    unknown, name = vocabulary.unknown
    if not targets or (unknown in targets and name not in fact.answer):
        became = name if targets else "no token"
        raise ValueError(
            f"The answer {fact.answer!r} is not in {model.name}'s vocabulary: it becomes {became}."
        )
    tokens = [text[first:last] for first, last in spans]
    left, right = sentence.subject or (0, 0)
    subject = [i for i, (first, last) in enumerate(spans) if last > left and first < right]

    if model.masked:
        for i in answer:
            ids[i], tokens[i] = tokenizer.mask_token_id, tokenizer.mask_token
    else:
        ids, tokens, answer = ids[:-1], tokens[:-1], [i - 1 for i in answer]
    framed, labels, offset = _frame(vocabulary, ids, tokens)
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
        subject=tuple(i + offset for i in subject),
    )


def _split_at(vocabulary: Vocabulary, text: str, start: int, end: int) -> tuple[list[int], list[Span]]:
    """Tokenise the text whole or, if a token would straddle an end of the answer, in three parts."""
    ids, spans = vocabulary.split(text)
    if any(first < cut < last for first, last in spans for cut in (start, end)):
        ids, spans = [], []
        for left, right in ((0, start), (start, end), (end, len(text))):
            part_ids, part_spans = vocabulary.split(text[left:right])
            ids += part_ids
            spans += [(first + left, last + left) for first, last in part_spans]
    return ids, spans


def _frame(
    vocabulary: Vocabulary, ids: list[int], tokens: list[str]
) -> tuple[tuple[int, ...], tuple[str, ...], int]:
    """Add the special tokens, but no second BOS to a text that brings its own."""
    opening = () if tuple(ids[: len(vocabulary.opening)]) == vocabulary.opening else vocabulary.opening
    name = vocabulary.tokenizer.backend_tokenizer.id_to_token
    labels = (*map(name, opening), *tokens, *map(name, vocabulary.closing))
    return (*opening, *ids, *vocabulary.closing), labels, len(opening)


def excerpts(
    model: Model, texts: Iterable[str], *, length: int | None = None, overlap: int = 0, predict: bool = False
) -> Iterator[Excerpt]:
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
            ids, labels, offset = _frame(vocabulary, all_ids[window], tokens)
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
            yield Excerpt(
                ids=ids, tokens=labels, answer=answer, targets=targets, text=text, body=body, spans=spans
            )
