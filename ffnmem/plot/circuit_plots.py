"""The figure of a fact's circuit."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, PathPatch, Rectangle
from matplotlib.path import Path

from ffnmem.plot.inputs import rows_of
from ffnmem.plot.theme import BLUE, GREEN, GREY, ORANGE, RED, axes, themed

STAGES = {
    "subject_neuron": ("Neurons at the subject", BLUE),
    "head": ("Attention heads (layer.head)", ORANGE),
    "answer_neuron": ("Neurons at the answer", GREEN),
}
_MOST_EDGES, _LONGEST_TEXT, _NAMED_HEADS = 24, 20, 2
_BOX_WIDTH, _BOX_HEIGHT = 0.18, 0.76
_SUPPORTS: dict[str, Any] = {"color": GREY}
_OPPOSES: dict[str, Any] = {"color": RED, "linestyle": "--"}


def columns(nodes: pd.DataFrame) -> tuple[dict[str, float], list[tuple[float, str, bool]]]:
    """Each stage's horizontal position, from 0 to 1, and the prompt's text in pieces with their positions.

    The pieces that hold the subject's last mention and the answer's place are marked True.
    """
    tokens = nodes[nodes["stage"] == "token"].sort_values("position")
    at = nodes.groupby("stage")["position"].first()
    stretch = (tokens["role"].fillna("") != tokens["role"].fillna("").shift()).cumsum()
    ends = sorted(
        int(stretch[tokens["position"] == at[stage]].iloc[0]) for stage in ("subject_neuron", "answer")
    )
    parts = np.searchsorted(ends, stretch) + np.searchsorted(ends, stretch, side="right")
    forward = at["subject_neuron"] <= at["answer"]
    places = (0.02, 0.21, 0.41, 0.75, 1.03) if forward else (-0.03, 0.25, 0.59, 0.79, 0.98)
    texts = []
    for part, own in tokens.groupby(parts)["name"]:
        text = " ".join("".join(own.fillna("").astype(str)).split())
        most = _LONGEST_TEXT if 0 < part < 4 else 3 * _LONGEST_TEXT // 4
        texts.append(
            (
                places[part],
                text if len(text) <= most else "…" + text[-most:].split(" ", 1)[-1],
                part not in (0, 2, 4) or (ends[0] == ends[1] and part == 2),
            )
        )
    stages = {"subject_neuron": 0.21, "head": 0.59, "answer_neuron": 0.91, "answer": 0.75}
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
        width = 0.3 + 3 * (size / max(strongest.max(), 1e-30)) ** 0.7
        style = _SUPPORTS if sums[source, target] > 0 else _OPPOSES
        curve = _curve(x_of, source, target)
        ax.add_patch(PathPatch(curve, fill=False, linewidth=width, alpha=0.7, zorder=1, **style))
    for (stage, layer), own in units.groupby(["stage", "layer"]):
        x, label = x_of[stage], _label(str(stage), own)
        if stage == "answer":
            frame = {"boxstyle": "round,pad=0.25", "facecolor": "white", "edgecolor": "black"}
            ax.text(x, top + 0.4, label, ha="center", va="bottom", size=10, bbox=frame, zorder=3)
            continue
        corner = (x - _BOX_WIDTH / 2, layer - _BOX_HEIGHT / 2)
        ax.add_patch(Rectangle(corner, _BOX_WIDTH, _BOX_HEIGHT, zorder=2, **_box_style(STAGES[stage][1])))
        ax.text(x, layer, label, ha="center", va="center_baseline", size=7, zorder=3)
    ax.set_xticks([x for x, *_ in texts], [text for _, text, _ in texts], size=8.5)
    for tick, (*_, marked) in zip(ax.get_xticklabels(), texts, strict=True):
        tick.set_color("black" if marked else GREY)
    for stages in (["subject_neuron"], ["head", "answer_neuron"]):
        left, right = (end(x_of[stage] for stage in stages) for end in (min, max))
        ax.axvspan(left - 0.6 * _BOX_WIDTH, right + 0.6 * _BOX_WIDTH, color="#f4f5f6", linewidth=0, zorder=0)
    ax.tick_params(axis="x", length=0)
    ax.set_yticks(range(0, top, 1 + top // 16))
    ax.set(xlim=(-0.07, 1.07), ylim=(-0.8, top + 1.8), ylabel="Layer", xlabel="Position in the prompt")
    answer = units.loc[units["stage"] == "answer", "name"].iloc[0]
    ax.set_title(f"How {answer} gets from the subject to the answer's position")
    handles: list[Any] = [Patch(label=label, **_box_style(colour)) for label, colour in STAGES.values()]
    for place, label, style in ((1, "Supports the answer", _SUPPORTS), (3, "Opposes it", _OPPOSES)):
        handles.insert(place, Line2D([], [], label=label, **style))
    ax.legend(handles=handles, loc="upper center", bbox_to_anchor=(0.5, -1.9 / max(top, 12)), ncols=3)
    return ax


def _curve(x_of: dict[str, float], source: tuple[str, int], target: tuple[str, int]) -> Path:
    """A curve between the facing sides of two boxes, so that it passes behind no other box."""
    (x0, y0), (x1, y1) = ((x_of[stage], layer) for stage, layer in (source, target))
    half = np.sign(x1 - x0) * _BOX_WIDTH / 2
    if target[0] == "answer":
        points = [(x0 + half, y0), (x1 - half / 8, y0), (x1 - half / 8, y0), (x1 - half / 8, y1 + 0.3)]
    else:
        points = [(x0 + half, y0), ((x0 + x1) / 2, y0), ((x0 + x1) / 2, y1), (x1 - half, y1)]
    return Path(points, [Path.MOVETO, Path.CURVE4, Path.CURVE4, Path.CURVE4])


def _box_style(colour: str) -> dict[str, Any]:
    return {"facecolor": 0.85 + 0.15 * np.array(to_rgba(colour)), "edgecolor": colour, "linewidth": 0.9}


def _label(stage: str, own: pd.DataFrame) -> str:
    names = own["name"].astype(str).tolist()
    if stage == "head":
        return ", ".join(names[:_NAMED_HEADS]) + f" +{len(names) - _NAMED_HEADS}" * (
            len(names) > _NAMED_HEADS
        )
    return names[0] if stage == "answer" else f"{len(names)} neuron{'s' * (len(names) > 1)}"
