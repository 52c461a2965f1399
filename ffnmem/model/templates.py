"""What stands around a question: a chat template, or a plain question-and-answer frame."""

from dataclasses import dataclass
from typing import Any

THINK, THOUGHT = "<think>", "</think>"
_QUESTION = "ffnmem-question"


@dataclass(frozen=True)
class Template:
    """The text before and after the user's words. The reply follows `tail`, after a `gap` if it is given."""

    head: str
    tail: str
    gap: str = ""
    thinking: bool = False


PLAIN = {"en": Template("Q: ", "\nA:", gap=" "), "zh": Template("问：", "\n答：")}


def chat_template(
    tokenizer: Any, *, masked: bool, chat: bool | None, system: str | None, thinking: bool
) -> Template | None:
    """The tokenizer's template for one turn, or None if questions get the plain frame."""
    if chat not in (None, True, False):
        raise ValueError(f"chat must be None, True or False, not {chat!r:.80}.")
    if system is not None and not isinstance(system, str):
        raise ValueError(f"system must be text, not {system!r:.80}.")
    if chat is False or masked or not tokenizer.chat_template:
        if chat or system is not None or thinking:
            cause = "chat=False switches it off" if chat is False else "it has none"
            raise ValueError(f"chat=True, system= and thinking= need a chat template, and {cause}.")
        return None
    turns = [{"role": "system", "content": system}, {"role": "user", "content": _QUESTION}][system is None :]
    try:
        text = tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True, enable_thinking=thinking, thinking=thinking
        )
        head, tail = text.split(_QUESTION)
    except Exception as error:  # a template is a program, and may raise anything
        raise ValueError(f"its chat template failed ({error}). chat=False does without it.") from error
    if not thinking and tail.rstrip().endswith(THINK):  # a template with no switch
        tail += f"\n{THOUGHT}\n\n"
    return Template(head, tail, thinking=thinking)
