"""The cells of a trace: which states each one restores, and the role of its token."""

from collections.abc import Sequence
from dataclasses import dataclass

from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.prompts import Prompt


@dataclass(frozen=True, slots=True)
class Cell:
    """The row for `layer`, which restores a site over `layers` at the clean prompt's `positions`."""

    site: Site
    layer: int
    layers: range
    positions: tuple[int, ...]
    role: str


def roles(prompt: Prompt, *, masked: bool) -> list[str]:
    """Each position's role. A subject of one token is `subject_last`, even if the answer comes next.

    `last` is the prompt's last token, or every mask. A causal model's later positions are `answer`.
    """
    first, last = prompt.subject[0], prompt.subject[-1]
    named = dict.fromkeys(prompt.answer, "last" if masked else "answer") | {prompt.answer[0]: "last"}
    named |= (
        dict.fromkeys(prompt.subject, "subject_middle") | {first: "subject_first"} | {last: "subject_last"}
    )
    return [named.get(p, "before" if p < first else "following") for p in range(len(prompt))]


def cells(
    role_of: dict[int, str], sites: Sequence[Site], windows: Sequence[range], *, by_role: bool
) -> list[Cell]:
    """By site, layer and position. The residual stream has no window: it already sums the layers below."""
    groups: dict[int | str, list[int]] = {}
    for position, role in role_of.items():
        groups.setdefault(role if by_role else position, []).append(position)
    return [
        Cell(site, layer, range(layer, layer + 1) if site == "residual" else window, tuple(p), role_of[p[0]])
        for site in sites
        for layer, window in enumerate(windows)
        for p in groups.values()
    ]


def label(model: Model, prompt: Prompt, positions: Sequence[int]) -> str:
    """The positions' text. A character that is cut into bytes labels each of them, and is written once."""
    decode = model.vocabulary.tokenizer.backend_tokenizer.decode
    continues = (p - 1 in positions and decode(prompt.ids[:p]).endswith("\ufffd") for p in positions)
    return "".join(prompt.tokens[p][cut:] for p, cut in zip(positions, continues, strict=True))
