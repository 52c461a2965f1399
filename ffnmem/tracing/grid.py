"""The cells of a trace: which states each one restores, and the role of its token."""

from collections.abc import Sequence
from dataclasses import dataclass

from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.places import At
from ffnmem.model.prompts import Prompt


@dataclass(frozen=True, slots=True)
class Cell:
    """One row of a trace's table, which is listed under `layer` and `positions`.

    To measure the row, the clean values of `site` are restored in `layers`, at the clean prompt's `restored`
    positions. `restored` equals `positions`, except that the positions which predict the answer are all
    restored together.
    """

    site: Site
    layer: int
    layers: range
    positions: tuple[int, ...]
    role: str
    restored: tuple[int, ...]


def roles(prompt: Prompt, *, masked: bool) -> list[str]:
    """Each position's role. A subject of one token is `subject_last`, even if the answer comes next.

    `last` is the prompt's last token, or every mask. A causal model's later positions are `answer`.
    """
    first, last = prompt.subject[0], prompt.last_mention[-1]
    named = dict.fromkeys(prompt.answer, "last" if masked else "answer") | {prompt.answer[0]: "last"}
    named |= (
        dict.fromkeys(prompt.subject, "subject_middle") | {first: "subject_first"} | {last: "subject_last"}
    )
    return [named.get(p, "before" if p < first else "following") for p in range(len(prompt))]


def cells(
    model: Model, prompt: Prompt, at: At, sites: Sequence[Site], windows: Sequence[range], *, by_role: bool
) -> list[Cell]:
    """The trace's rows in order. The residual stream needs no window, as it sums the layers below."""
    role_of, traced = roles(prompt, masked=model.masked), prompt.positions(at)
    groups: dict[int | str, tuple[int, ...]] = {}
    for position in traced:
        key = role_of[position] if by_role else position
        groups[key] = (*groups.get(key, ()), position)
    # The whole answer returns only if every one of its tokens does.
    answer = set(prompt.answer).intersection(traced)
    together = answer if model.masked else {prompt.answer[0]}
    restored = {p: p if together.isdisjoint(p) else tuple(sorted(answer.union(p))) for p in groups.values()}
    return [
        Cell(site, layer, range(layer, layer + 1) if site == "residual" else window, p, role_of[p[0]], own)
        for site in sites
        for layer, window in enumerate(windows)
        for p, own in restored.items()
    ]


def label(model: Model, prompt: Prompt, positions: Sequence[int]) -> str:
    """The positions' text. A character that spans several byte tokens is written once."""
    decode = model.vocabulary.tokenizer.backend_tokenizer.decode
    continues = (p - 1 in positions and decode(prompt.ids[:p]).endswith("\ufffd") for p in positions)
    return "".join(prompt.tokens[p][cut:] for p, cut in zip(positions, continues, strict=True))
