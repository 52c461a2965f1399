"""A circuit as SVG with its units' cards. The report's script makes it respond to clicks and to a slider."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ffnmem.plot.circuit_plots import STAGES, columns
from ffnmem.reports.pages import template

_WIDTH, _MARGIN, _ROW, _UNIT = 940, 50, 26, 56


def shown_units(nodes: pd.DataFrame, edges: pd.DataFrame, most: int = 12) -> pd.DataFrame:
    """The answer, and of each stage the `most` units with the strongest edges."""
    strength = edges["estimate"].abs().groupby(edges["source"]).sum()
    units = nodes[nodes["node"].isin(strength.index) | (nodes["stage"] == "answer")]
    units = units.assign(strength=units["node"].map(strength)).sort_values("strength", ascending=False)
    return units.groupby("stage").head(most)


def circuit_view(
    nodes: pd.DataFrame, edges: pd.DataFrame, cards: Sequence[dict[str, Any]], heads: pd.DataFrame
) -> str:
    """`cards` are those of the neurons among `shown_units`, and `heads` is the table of `head_cards`."""
    (x_of, texts), units = columns(nodes), shown_units(nodes, edges)
    top, span = int(nodes["layer"].max()), _WIDTH - 2 * _MARGIN
    # Boxes stand side by side, and a crowded layer gets more rows.
    peers = units.groupby(["stage", "layer"])
    row, place = divmod(peers.cumcount(), 4)
    in_row = (peers["node"].transform("size") - 4 * row).clip(upper=4)
    heights = (row + 1).groupby(units["layer"]).max().reindex(range(top + 1), fill_value=1)
    y_of = _ROW * (heights[::-1].cumsum() - heights + 1)
    units = units.assign(
        x=_MARGIN + span * units["stage"].map(x_of) + _UNIT * (place - (in_row - 1) / 2),
        y=units["layer"].map(y_of) + _ROW * row,
        colour=units["stage"].map({stage: colour for stage, (_, colour) in STAGES.items()}).fillna("#000"),
    )
    lines = edges.merge(units, left_on="source", right_on="node").merge(
        units, left_on="target", right_on="node"
    )
    lines = lines.assign(size=lines["estimate"].abs()).sort_values("size", ascending=False)
    return template("circuit.html").render(
        width=_WIDTH,
        height=int(y_of[0] + _ROW * (heights[0] + 1)),
        layers=y_of[y_of.index < top].items(),
        texts=[(min(_MARGIN + span * x, _WIDTH - _MARGIN), text, marked) for x, text, marked in texts],
        units=units.to_dict("records"),
        lines=lines.assign(size=0.4 + 5 * (lines["size"] / max(lines["size"].max(), 1e-30)) ** 0.5).to_dict(
            "records"
        ),
        stages=STAGES.values(),
        cards=cards,
        heads=heads.to_dict("records"),
    )
