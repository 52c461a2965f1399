"""The figure of a mixture's experts."""

import pandas as pd
from matplotlib.axes import Axes

from ffnmem.plot.inputs import one_prompt, rows_of
from ffnmem.plot.panels import COLUMN, finish, label_rows
from ffnmem.plot.theme import DIVERGING, GREY, axes, themed


@themed
def expert_map(table: pd.DataFrame, *, prompt: int | str = 0, ax: Axes | None = None) -> Axes:
    """The experts that one prompt uses, by token and layer, from `experts`.

    Each dot is a chosen expert, with its number. Its area is the routing weight, and its colour the effect.
    """
    table = rows_of(table, "experts", "position", "layer", "expert", "weight", "effect")
    rows, name = one_prompt(table, prompt, ["position", "layer", "expert"])
    rows = rows.sort_values(["position", "layer", "weight"], ascending=[True, True, False])
    tokens, slot = rows.drop_duplicates("position"), rows.groupby(["position", "layer"]).cumcount()
    slots, layers = slot.max() + 1, rows["layer"].max() + 1
    height = rows["position"].rank(method="dense") - 1 + 0.8 * ((slot + 0.5) / slots - 0.5)
    size = (min(max(COLUMN, 2.4 + 0.45 * layers), 24), min(1.5 + 0.2 * slots * len(tokens), 24))
    ax, limit = axes(ax, size=size), rows["effect"].abs().max() or 1
    area = 8 + 100 * rows["weight"].abs() / rows["weight"].abs().max()
    colours = {"c": rows["effect"], "cmap": DIVERGING, "vmin": -limit, "vmax": limit}
    dots = ax.scatter(rows["layer"], height, s=area, edgecolors=GREY, linewidths=0.5, **colours)
    for layer, y, expert in zip(rows["layer"], height, rows["expert"], strict=True):
        ax.annotate(str(expert), (layer, y), xytext=(7, 0), textcoords="offset points", va="center", size=7)
    for row in range(1, len(tokens)):
        ax.axhline(row - 0.5, color="#E5E5E5", linewidth=0.8)
    label_rows(ax, list(tokens["token"]))
    ax.set_xticks(range(layers))
    ax.set_xlim(-0.5, layers - 0.4)
    finish(ax, f"Experts chosen: {name}", "Layer (dot area: routing weight)", "Token")
    ax.figure.colorbar(dots, ax=ax, label="Effect of zeroing it (nats)")
    return ax
