"""Figures of causal traces, attention knock-outs and grafts."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ffnmem.plot.inputs import of_first_prompt, rows_of, titled
from ffnmem.plot.theme import BLUE, DIVERGING, GREEN, GREY, ORANGE, PURPLE, RED, SKY, axes, themed
from ffnmem.statistics import ROLES, gain, mean_by_role, share_left, summarise
from ffnmem.validation import check_choice

_SITES = {"residual": "Residual stream", "ffn": "FFN", "attention": "Attention"}
_UNITS = {"effect": "Probability regained", "log_effect": "Log-probability regained (nats)"}
_ROLE_NAMES = (
    "Before the subject",
    "First subject token",
    "Middle subject tokens",
    "Last subject token",
    "Following tokens",
    "Last token",
    "Within the answer",
)
_ROLE_COLOURS = (GREY, ORANGE, PURPLE, RED, GREEN, BLUE, SKY)
_MOST_LABELS = 55


@themed
def trace_map(
    table: pd.DataFrame, *, site: str | None = None, value: str = "effect", ax: Axes | None = None
) -> Axes | Figure:
    """The first prompt's layer × token effects, from `trace`. A star marks the subject's tokens.

    Each site has a panel and its own colour scale. Given `ax`, only `site`, or else the first, is drawn.
    """
    check_choice("value", value, _UNITS)
    table = rows_of(table, "trace", "site", "position", value)
    rows = of_first_prompt(table)
    tokens = rows.drop_duplicates("position").sort_values("position")
    labels = [repr(token)[1:-1] if token.isspace() else token.strip()[:24] for token in tokens["token"]]
    labels = [
        f"{label} *" if "subject" in role else label
        for label, role in zip(labels, tokens["role"], strict=True)
    ]
    step = -(-len(labels) // _MOST_LABELS)
    panels = _panels(rows, site, ax, height=min(1.5 + 0.24 * len(labels), 14), sharey=True)
    for name, panel in panels.items():
        grid = rows[rows["site"] == name].pivot_table(index="position", columns="layer", values=value)
        limit = np.abs(grid.to_numpy()).max() or 1
        edges = np.r_[grid.columns, grid.columns[-1] + 1] - 0.5, np.arange(len(grid) + 1) - 0.5
        mesh = panel.pcolormesh(*edges, grid, cmap=DIVERGING, vmin=-limit, vmax=limit)
        panel.set_yticks(range(len(labels))[::step], labels[::step])
        panel.set_ylim(len(labels) - 0.5, -0.5)
        last = name == list(panels)[-1]
        panel.figure.colorbar(mesh, ax=panel, label=_UNITS[value] if last else None)
    next(iter(panels.values())).set_ylabel("Token (* subject)")
    first = rows.iloc[0]
    title = (
        f"{titled('Restoring one state in', rows)}  "
        f"(probability {first['prob_clean']:.2g} clean, {first['prob_corrupted']:.2g} corrupted)"
    )
    return ax or _figure_of(panels, title)


@themed
def trace_roles(
    table: pd.DataFrame,
    *,
    site: str | None = None,
    value: str | None = None,
    title: str = "Mean effect of restoring one state",
    ax: Axes | None = None,
) -> Axes | Figure:
    """Mean effects by role and layer with 95% intervals over facts, from `trace` or `mean_by_role`.

    Each site has a panel, and the FFN and attention share a scale. Given `ax`, only `site`, or else the
    first, is drawn.
    """
    table = rows_of(table, "trace", "site", "role")
    summary = table if "mean" in table else mean_by_role(table, value=value or "effect")
    averaged = summary["value"].iloc[0] if "value" in summary else value or "effect"
    check_choice("value", averaged, _UNITS)
    if value not in (None, averaged):
        raise ValueError(f"The table holds means of {averaged!r}. Give mean_by_role value={value!r}.")
    panels = _panels(summary, site, ax, height=3.3, sharey=False)
    if {"ffn", "attention"} <= panels.keys():
        panels["attention"].sharey(panels["ffn"])
    for name, panel in panels.items():
        for role, label, colour in zip(ROLES, _ROLE_NAMES, _ROLE_COLOURS, strict=True):
            rows = summary[(summary["site"] == name) & (summary["role"] == role)]
            if rows["mean"].any():
                _band(panel, rows, label, colour)
    first = next(iter(panels.values()))
    first.set_ylabel(_UNITS[averaged])
    if ax:
        ax.legend()
        return ax
    columns = 1 + len(panels)
    first.figure.legend(*first.get_legend_handles_labels(), loc="outside lower center", ncols=columns)
    return _figure_of(panels, f"{title} ({summary['n'].max()} facts, 95% intervals)")


@themed
def knockout_curve(
    table: pd.DataFrame,
    *,
    title: str = "Blocking attention, a window of layers at a time",
    ax: Axes | None = None,
) -> Axes:
    """What is left of the answer's probability and of the neurons' firing, from `knock_out`."""
    table = rows_of(table, "knock_out without layers=", "layer", "first_layer")
    ax = axes(ax, size=(5.6, 3.6))
    ax.axhline(1, color="black", linestyle=":", linewidth=1)
    _band(ax, share_left(table, "layer"), "Mean probability of the answer", BLUE)
    if "firing" in table:
        _band(ax, summarise(table, "firing", ["layer"]), "Activation of the fact's neurons", RED)
    ax.set_ylim(bottom=min(0, ax.get_ylim()[0]))
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="Layer at the window's centre", ylabel="Share left (95% interval)", title=title)
    ax.legend()
    return ax


@themed
def graft_curve(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The answers' gain from each layer's weights, from one or more tables of `graft(..., by_layer=True)`."""
    table = rows_of(table, "graft with by_layer=True", "layer", "parts")
    ax = axes(ax, size=(5.6, 3.6))
    ax.axhline(0, color="black", linestyle=":", linewidth=1)
    for parts, rows in gain(table, ["parts", "layer"]).groupby("parts", sort=False):
        _band(ax, rows, str(parts), None)
    ax.locator_params(axis="x", integer=True)
    title = "Grafting one layer's weights at a time"
    ax.set(xlabel="Layer", ylabel="Log-probability gained (nats, 95% interval)", title=title)
    ax.legend()
    return ax


def _panels(
    table: pd.DataFrame, site: str | None, ax: Axes | None, *, height: float, sharey: bool
) -> dict[str, Axes]:
    sites: Sequence[str] = list(table["site"].unique())
    if site is not None:
        check_choice("site", site, sites)
        sites = [site]
    size = (1.4 + 3.1 * len(sites), height)
    row = [ax] if ax else plt.subplots(1, len(sites), figsize=size, sharey=sharey, squeeze=False)[1][0]
    panels = dict(zip(sites, row, strict=False))
    for name, panel in panels.items():
        panel.set(
            title=_SITES.get(name, name),
            xlabel="Layer" if name == "residual" else "Layer at the window's centre",
        )
        panel.locator_params(axis="x", integer=True)
    return panels


def _figure_of(panels: dict[str, Axes], title: str) -> Figure:
    figure = next(iter(panels.values())).get_figure(root=True)
    assert figure is not None
    figure.suptitle(title)
    return figure


def _band(ax: Axes, summary: pd.DataFrame, label: str, colour: str | None) -> None:
    (line,) = ax.plot(
        summary["layer"], summary["mean"], color=colour, label=label, marker="o", markersize=2.5
    )
    ax.fill_between(
        summary["layer"], summary["low"], summary["high"], color=line.get_color(), alpha=0.18, linewidth=0
    )
