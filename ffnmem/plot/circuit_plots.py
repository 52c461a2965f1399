"""The figure of a fact's circuit."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ffnmem.plot.inputs import rows_of
from ffnmem.plot.theme import BLUE, GREEN, GREY, ORANGE, RED, axes, themed

STAGES = {
    "subject_neuron": ("Subject's neurons", BLUE),
    "head": ("Heads", ORANGE),
    "answer_neuron": ("Answer's neurons", GREEN),
}
_MOST_EDGES, _LONGEST_TEXT, _NAMED_HEADS = 28, 22, 3


def columns(nodes: pd.DataFrame) -> tuple[dict[str, float], list[tuple[float, str, bool]]]:
    """Where each stage lies, from 0 to 1, and the prompt's stretches of text with their places.

    The subject's last mention and the answer's place are set apart, and marked True.
    """
    tokens = nodes[nodes["stage"] == "token"].sort_values("position")
    at = nodes.groupby("stage")["position"].first()
    stretch = (tokens["role"].fillna("") != tokens["role"].fillna("").shift()).cumsum()
    ends = sorted(
        int(stretch[tokens["position"] == at[stage]].iloc[0]) for stage in ("subject_neuron", "answer")
    )
    parts = np.searchsorted(ends, stretch) + np.searchsorted(ends, stretch, side="right")
    forward = at["subject_neuron"] <= at["answer"]
    places = (0.02, 0.2, 0.42, 0.74, 0.98) if forward else (0.02, 0.26, 0.58, 0.8, 0.98)
    texts = []
    for part, own in tokens.groupby(parts)["name"]:
        text = " ".join("".join(own.fillna("").astype(str)).split())
        most = _LONGEST_TEXT if 0 < part < 4 else _LONGEST_TEXT // 2
        texts.append(
            (
                places[part],
                text if len(text) <= most else "…" + text[1 - most :],
                part not in (0, 2, 4) or (ends[0] == ends[1] and part == 2),
            )
        )
    stages = {"subject_neuron": 0.2, "head": 0.6, "answer_neuron": 0.88, "answer": 0.74}
    return {stage: x if forward else 1 - x for stage, x in stages.items()}, texts


@themed
def circuit(nodes: Any, edges: pd.DataFrame | None = None, *, ax: Axes | None = None) -> Axes:
    """Tokens across and layers up, from a `Circuit` or from its `nodes` and `edges`.

    A stage's units in one layer share a box. A line sums the estimated direct effects between two boxes.
    """
    if edges is None:
        nodes, edges = getattr(nodes, "nodes", nodes), getattr(nodes, "edges", None)
    nodes = rows_of(nodes, "circuit(...).nodes", "node", "stage", "layer", "position")
    edges = rows_of(edges, "circuit(...).edges", "source", "target", "estimate")
    (x_of, texts), units = columns(nodes), nodes[nodes["stage"] != "token"]
    top = int(units["layer"].max())
    ax = axes(ax, size=(6.4, 1.7 + 0.2 * max(top, 12)))
    box = units.set_index("node")[["stage", "layer"]].apply(tuple, axis=1)
    sums = edges.groupby([edges["source"].map(box), edges["target"].map(box)])["estimate"].sum()
    strongest = sums.abs().nlargest(_MOST_EDGES)
    for (source, target), size in strongest[::-1].items():
        width = 0.3 + 3.2 * (size / max(strongest.max(), 1e-30)) ** 0.5
        colour = GREY if sums[source, target] > 0 else RED
        x, y = zip(
            *((x_of[stage], layer + (stage == "answer") / 2) for stage, layer in (source, target)),
            strict=True,
        )
        ax.plot(x, y, color=colour, linewidth=width, alpha=0.75, zorder=1, solid_capstyle="round")
    for (stage, layer), own in units.groupby(["stage", "layer"]):
        colour = STAGES.get(stage, ("", "black"))[1]
        style = {"boxstyle": "round,pad=0.18", "facecolor": "white", "edgecolor": colour, "linewidth": 1.1}
        size, y = (9, layer + 0.5) if stage == "answer" else (7, layer)
        ax.text(x_of[stage], y, _label(stage, own), ha="center", va="center", size=size, bbox=style, zorder=2)
    ax.set_xticks([x for x, *_ in texts], [text for _, text, _ in texts], size=8)
    for label, (*_, marked) in zip(ax.get_xticklabels(), texts, strict=True):
        label.set_color("black" if marked else GREY)
    ax.tick_params(axis="x", length=0)
    ax.set_yticks(range(0, top, 1 + top // 16))
    ax.set(xlim=(-0.04, 1.04), ylim=(-0.8, top + 1.3), ylabel="Layer", xlabel="Tokens")
    ax.set_title(
        f"The circuit that brings {units.loc[units['stage'] == 'answer', 'name'].iloc[0]} from the subject"
    )
    handles = [
        Line2D([], [], marker="s", markerfacecolor="white", color=colour, linestyle="", label=label)
        for label, colour in STAGES.values()
    ]
    handles += [Line2D([], [], color=GREY, label="Supports"), Line2D([], [], color=RED, label="Opposes")]
    ax.legend(
        handles=handles,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.11 - 0.5 / max(top, 12)),
        ncols=5,
        columnspacing=1,
        handletextpad=0.3,
    )
    return ax


def _label(stage: str, own: pd.DataFrame) -> str:
    names = own["name"].astype(str).tolist()
    if stage == "head":
        return " ".join(names[:_NAMED_HEADS]) + (
            f" +{len(names) - _NAMED_HEADS}" if len(names) > _NAMED_HEADS else ""
        )
    return names[0] if len(names) == 1 else f"{len(names)} neurons"
