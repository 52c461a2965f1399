"""Put a question to a model, and set a fact's answer where it stands in the model's own reply.

The place of an answer must be fixed before anything is measured. So replies are written below the engine, by
`transformers` itself and outside every scope, where no intervention or edit can reach them.
"""

from collections.abc import Iterable, Sequence
from contextvars import Context
from itertools import takewhile
from weakref import WeakKeyDictionary

import torch
from transformers import GenerationConfig

from ffnmem.facts.fact import Fact
from ffnmem.facts.replies import Reply, read_reply, subject_mentions
from ffnmem.facts.wording import (
    Sentence,
    around,
    around_subject,
    fill,
    is_question,
    joined,
    language_of,
    shifted,
    space_between,
)
from ffnmem.model.language_model import Model
from ffnmem.model.network import Network
from ffnmem.model.quiet import quiet_libraries
from ffnmem.model.templates import PLAIN, THOUGHT, Template
from ffnmem.progress import progress

_REPLY_TOKENS, _PLAIN_TOKENS, _THINKING_TOKENS = 48, 24, 1024
_MOST_ROWS, _MOST_TOKENS = 32, 8192

# For each model, what it wrote after each text, and whether the user had hooks of their own on it then.
_written: WeakKeyDictionary[Network, dict[tuple[str, bool], str]] = WeakKeyDictionary()


def template_for(model: Model, question: str) -> Template:
    return model.vocabulary.template or PLAIN[language_of(question)]


def reply_tokens(model: Model) -> int:
    """How many tokens of a reply are read."""
    template = model.vocabulary.template
    return _PLAIN_TOKENS if template is None else _REPLY_TOKENS + _THINKING_TOKENS * template.thinking


def question_ids(model: Model, text: str) -> tuple[int, ...]:
    """The tokens of a question in its template. A chat template brings its own special tokens."""
    ids = model.vocabulary.split(text)[0]
    return tuple(ids) if model.vocabulary.template else model.vocabulary.framed(ids, ())[0]


def fetch_replies(model: Model, facts: Iterable[Fact], *, started: bool = False) -> None:
    """Write, in batches, the replies that the facts' questions need. `started` adds those with a start."""
    wanted = (fact for fact in facts if started or fact.reply is None)
    asked = [(f, typed) for f in wanted for typed in (f.prompt, *f.paraphrases) if is_question(typed)]
    if asked and not model.masked:
        _continued(model, ["".join(_opening(model, *one)[1:]) for one in asked])


def reply_to(model: Model, fact: Fact, typed: str) -> Reply:
    """The plain model's greedy reply to a question of the fact, or of the fact that it was made from."""
    question, turn, start = _opening(model, fact, typed)
    return read(model, fact, question, start + _continued(model, [turn + start])[0], len(start))


def read(model: Model, fact: Fact, question: str, text: str, start: int = 0) -> Reply:
    """Find the answer in a reply, after its first `start` characters and after any thinking."""
    if model.vocabulary.template is None:  # A base model goes on to ask the next question.
        text = text[:start] + text[start:].partition("\n")[0]
    if THOUGHT in text:
        start = max(start, text.index(THOUGHT) + len(THOUGHT))
    origin = fact.first_asked
    return read_reply(question, text, origin.subject or fact.subject, origin.answers, origin.against, start)


def in_reply(model: Model, fact: Fact, typed: str) -> tuple[Sentence, int]:
    """A question in its template, then the reply up to the fact's answer; and where the reply starts."""
    question, asked = joined(around_subject(typed.strip(), fact.subject), fact.subject)
    template, answer = template_for(model, _first_question(fact, typed)), fact.answer
    turn = template.head + question + template.tail
    if fact.reply is not None or model.masked:
        given = fill(fact.reply or "", answer, fact.subject)
        gap = template.gap and space_between(turn, given.text)
        frame = gap + given.text[: given.answer[0]]
        named = shifted((span for span in given.subjects if span[1] <= given.answer[0]), len(gap))
    else:
        reply, subject = reply_to(model, fact, typed), fact.first_asked.subject or fact.subject
        frame = reply.text[: reply.place] or template.gap
        named = subject_mentions(frame, subject)
        if fact.subject != subject:
            frame, named = joined(around(frame, named), fact.subject)
        if reply.said.casefold() == answer.casefold():
            answer = reply.said
    subjects = (*shifted(asked, len(template.head)), *shifted(named, len(turn)))
    text = turn + frame + answer
    return Sentence(text, (len(text) - len(answer), len(text)), subjects), len(turn)


def _first_question(fact: Fact, typed: str) -> str:
    """The question as it was before a lead-in was added or the subject swapped."""
    origin = fact.first_asked
    stretches = around_subject(typed.removeprefix(origin.lead_in).strip(), fact.subject)
    return joined(stretches, origin.subject or fact.subject)[0]


def _opening(model: Model, fact: Fact, typed: str) -> tuple[str, str, str]:
    """The first question, the same in its template, and the given start of the reply."""
    question = _first_question(fact, typed)
    template, start = template_for(model, question), ""
    if fact.reply:
        given = fill(fact.reply, fact.answer, fact.first_asked.subject or fact.subject)
        start = (template.gap + given.text[: given.answer[0]]).rstrip(" ")
    return question, template.head + question + template.tail, start


def _continued(model: Model, texts: Sequence[str]) -> list[str]:
    """What the plain model writes after each text. Each is written once for a loaded model.

    The user's own hooks can't be lifted, so what is written under them serves only while some are on.
    """
    known = _written.setdefault(model.network, {})
    missing = [text for text in dict.fromkeys(texts) if (text, False) not in known]
    hooked = bool(missing) and model.hooked
    inputs = {text: question_ids(model, text) for text in missing if (text, hooked) not in known}
    left = sorted(inputs, key=lambda text: -len(inputs[text]))
    with progress("Asking the model", len(left)) as advance:
        while left:
            width = len(inputs[left[0]])
            room = min(reply_tokens(model), model.vocabulary.context - width)
            # A question near the end of the context goes alone, so that it shortens no other's reply.
            rows = min(_MOST_ROWS, _MOST_TOKENS // (width + room)) if room == reply_tokens(model) else 1
            group, left = left[: rows or 1], left[rows or 1 :]
            written = Context().run(_write, model, [inputs[text] for text in group], room)
            known.update({(text, hooked): own for text, own in zip(group, written, strict=True)})
            advance(len(group))
    return [known[text, (text, False) not in known] for text in texts]


def _write(model: Model, inputs: Sequence[tuple[int, ...]], length: int) -> list[str]:
    """Greedy, whatever sampling or penalties the checkpoint's own settings ask for."""
    if length < 1:
        return [""] * len(inputs)
    vocabulary, ends = model.vocabulary, sorted(end for end in model.end_tokens if end is not None)
    width, size = max(map(len, inputs)), model.network.hf.config.get_text_config().vocab_size
    ids = torch.tensor([(-1,) * (width - len(own)) + own for own in inputs], device=model.device)
    settings = GenerationConfig(
        max_new_tokens=length,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
        use_cache=True,
        eos_token_id=ends or None,
        pad_token_id=vocabulary.sink,
        suppress_tokens=list(range(len(vocabulary.tokenizer), size)) or None,
    )
    with quiet_libraries(), model.network.running():
        rows = model.network.hf.generate(ids.clamp(min=0), settings, attention_mask=(ids >= 0).long())
    return [
        vocabulary.continuation(row[width - 1], list(takewhile(lambda token: token not in ends, row[width:])))
        for row in rows.tolist()
    ]
