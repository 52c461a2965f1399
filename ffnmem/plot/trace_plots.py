"""Figures of causal traces, attention knock-outs and grafts."""

from itertools import cycle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ffnmem.plot.inputs import groups_of, one_prompt, rows_of, titled
from ffnmem.plot.panels import (
    COLUMN,
    PAGE,
    Legend,
    Style,
    band,
    coloured,
    finish,
    label_rows,
    legend_of,
    wrap,
)
from ffnmem.plot.theme import (
    BLACK,
    BLUE,
    DIVERGING,
    GREEN,
    GREY,
    ORANGE,
    PALETTE,
    PURPLE,
    RED,
    SKY,
    axes,
    themed,
)
from ffnmem.statistics import ROLES, gain, mean_by_role, share_left, summarise
from ffnmem.validation import check_choice

_SITES = {"residual": "Residual stream", "ffn": "FFN", "attention": "Attention"}
_UNITS = {"effect": "Probability regained", "log_effect": "Log p regained (nats)"}
_ROLE_NAMES = (
    "Before the subject",
    "First subject token",
    "Middle subject tokens",
    "Last subject token",
    "Following tokens",
    "Last token",
    "Within the answer",
)
_ROLE_STYLES: dict[str, Style] = {
    role: {"label": name, "color": colour, "marker": "o"}
    for role, name, colour in zip(
        ROLES, _ROLE_NAMES, (GREY, ORANGE, PURPLE, RED, GREEN, BLUE, SKY), strict=True
    )
}
_ANSWER: Style = {"color": BLUE, "marker": "o"}
_FIRING: Style = {"color": RED, "marker": "s", "linestyle": "--"}
_CENTRE = "Window's centre layer"


@themed
def trace_map(
    table: pd.DataFrame,
    *,
    prompt: int | str = 0,
    site: str | None = None,
    value: str = "effect",
    ax: Axes | None = None,
) -> Axes | Figure:
    """One prompt's effects by layer and token, from `trace`. A star marks the subject's tokens.

    Each site has a panel and its own colour scale. Given `ax`, only `site`, or else the first, is drawn.
    """
    check_choice("value", value, _UNITS)
    table = rows_of(table, "trace", "site", "position", value)
    rows, name = one_prompt(table, prompt, ["site", "position", "layer"])
    tokens = rows.drop_duplicates("position").sort_values("position")
    labels = [repr(token)[1:-1] if token.isspace() else token.strip()[:24] for token in tokens["token"]]
    labels = [
        f"{label} *" if "subject" in role else label
        for label, role in zip(labels, tokens["role"], strict=True)
    ]
    sites = _sites(rows, site, ax)
    panels = [ax] if ax else _grid(1, len(sites), min(2.1 + 0.17 * len(labels), 14), sharey=True)[0]
    for shown, panel in zip(sites, panels, strict=True):
        grid = rows[rows["site"] == shown].pivot_table(index="position", columns="layer", values=value)
        limit = np.abs(grid.to_numpy()).max() or 1
        edges = np.r_[grid.columns, grid.columns[-1] + 1] - 0.5, np.arange(len(grid) + 1) - 0.5
        mesh = panel.pcolormesh(*edges, grid, cmap=DIVERGING, vmin=-limit, vmax=limit)
        label_rows(panel, labels)
        _finish_site(panel, shown, f": {name}" if ax else "", "Token (* subject)" * (shown == sites[0]))
        ticks: Style = {
            "location": "right" if ax else "bottom",
            "format": "{x:.2g}",
            "ticks": [-limit, 0, limit],
        }
        panel.figure.colorbar(mesh, ax=panel, shrink=0.8, label=_UNITS[value], **ticks)
    clean, corrupted = rows[["prob_clean", "prob_corrupted"]].iloc[0]
    title = (
        f"Restoring one state: {name}. The answer has p = {clean:.2g} clean and {corrupted:.2g} corrupted."
    )
    return ax or _with_title(panels[0], title)


@themed
def trace_roles(
    table: pd.DataFrame,
    *,
    site: str | None = None,
    role: str | None = None,
    value: str | None = None,
    hue: str | None = None,
    title: str = "Mean effect of restoring one state",
    ax: Axes | None = None,
) -> Axes | Figure:
    """Mean effects by role and layer with 95% intervals over facts, from `trace` or `mean_by_role`.

    Each site has a panel, and the FFN and attention share a scale. Given `ax`, only `site`, or else the
    first, is drawn. Each group of `hue` has a row of panels, or a colour if only one `role` is drawn.
    """
    table = rows_of(table, "trace", "site", "role")
    averaged = table["value"].iloc[0] if "value" in table else value or "effect"
    check_choice("value", averaged, _UNITS)
    if value not in (None, averaged):
        raise ValueError(f"The table holds means of {averaged!r}. Give mean_by_role value={value!r}.")
    if role is not None:
        check_choice("role", role, list(table["role"].unique()))
        table = table[table["role"] == role]
    sites = _sites(table, site, ax)
    groups = groups_of(table[table["site"].isin(sites)], hue, ["site", "role", "position", "layer"])
    means = {
        name: rows if "mean" in rows else mean_by_role(rows, value=averaged) for name, rows in groups.items()
    }
    tiers = {"": means} if role else {name: {"": rows} for name, rows in means.items()}
    if ax and len(tiers) > 1:
        raise ValueError(
            'One panel can compare groups for only one role. Give role=, such as "subject_last".'
        )
    drawn = [name for name in ROLES if name in set(table["role"])]
    legend = legend_of(
        means if role else {}, {_ROLE_STYLES[name]["label"]: _ROLE_STYLES[name] for name in drawn}
    )
    counts = sorted({rows["n"].max() for rows in means.values()})
    covered = (
        "one fact"
        if counts == [1]
        else f"{' to '.join(map(str, counts[:1] + counts[1:][-1:]))} facts, 95% intervals"
    )

    grid = [[ax]] if ax else _grid(len(tiers), len(sites), 0.8 + 2.3 * len(tiers), sharey=False)
    for (tier, own), panels in zip(tiers.items(), grid, strict=True):
        if {"ffn", "attention"} <= set(sites):
            panels[sites.index("attention")].sharey(panels[sites.index("ffn")])
        for shown, panel in zip(sites, panels, strict=True):
            for rows, style in coloured(own):
                for name, line in rows[rows["site"] == shown].groupby("role", sort=False):
                    band(panel, line, "layer", **_ROLE_STYLES[str(name)] | style)
            label = _UNITS[averaged] + f" ({tier})" * bool(tier) if shown == sites[0] else ""
            _finish_site(panel, shown, f" ({covered})" if ax else "", label, legend if ax else None)
    if ax:
        return ax
    figure = _with_title(grid[0][0], f"{title} ({covered})")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=1 + len(sites))
    return figure


@themed
def knockout_curve(
    table: pd.DataFrame,
    *,
    hue: str | None = None,
    title: str = "Blocking attention",
    ax: Axes | None = None,
) -> Axes:
    """The share of the answer's probability, and of the neurons' activation, that `knock_out` leaves."""
    table = rows_of(table, "knock_out without layers=", "layer", "first_layer")
    groups = groups_of(table, hue, ["layer"])
    ax = axes(ax, size=(COLUMN, 3.2))
    ax.axhline(1, color=BLACK, linestyle=":", linewidth=1)
    for rows, style in coloured(groups):
        band(ax, share_left(rows, "layer"), "layer", **_ANSWER | style)
        if "firing" in rows:
            band(ax, summarise(rows, "firing", "layer"), "layer", **_FIRING | style)
    ax.set_ylim(bottom=min(0, ax.get_ylim()[0]))
    ax.locator_params(axis="x", integer=True)
    kinds = {"Answer's probability": _ANSWER} | (
        {"Neurons' activation": _FIRING} if "firing" in table else {}
    )
    return finish(ax, titled(title, groups), _CENTRE, "Share left", legend_of(groups, kinds))


@themed
def graft_curve(table: pd.DataFrame, *, hue: str | None = None, ax: Axes | None = None) -> Axes:
    """The answers' gain from each layer's weights, from one or more tables of `graft(..., by_layer=True)`."""
    table = rows_of(table, "graft with by_layer=True", "layer", "parts")
    groups = groups_of(table, hue, ["parts", "layer"])
    styles = zip(cycle(PALETTE), cycle("os^Dv"), cycle(("-", "--", ":")))
    kinds = {
        parts: dict(zip(("color", "marker", "linestyle"), next(styles), strict=True))
        for parts in table["parts"].unique()
    }
    ax = axes(ax, size=(COLUMN, 3.2))
    ax.axhline(0, color=BLACK, linestyle=":", linewidth=1)
    for rows, style in coloured(groups):
        for parts, own in gain(rows, ["parts", "layer"]).groupby("parts", sort=False):
            band(ax, own, "layer", **kinds[parts] | style)
    ax.locator_params(axis="x", integer=True)
    title = titled("Grafting one layer's weights", groups)
    return finish(ax, title, "Layer", "Log-probability gained (nats)", legend_of(groups, kinds))


def _sites(table: pd.DataFrame, site: str | None, ax: Axes | None) -> list[str]:
    sites = list(table["site"].unique())
    if site is not None:
        check_choice("site", site, sites)
        return [site]
    return sites[:1] if ax else sites


def _grid(rows: int, columns: int, height: float, *, sharey: bool) -> list[list[Axes]]:
    size = (COLUMN if columns == 1 else PAGE, height)
    return plt.subplots(rows, columns, figsize=size, sharey=sharey, squeeze=False)[1].tolist()


def _finish_site(panel: Axes, site: str, note: str, ylabel: str, legend: Legend | None = None) -> None:
    panel.locator_params(axis="x", integer=True, nbins=6)
    finish(panel, _SITES.get(site, site) + note, "Layer" if site == "residual" else _CENTRE, ylabel, legend)


def _with_title(panel: Axes, title: str) -> Figure:
    figure = panel.get_figure(root=True)
    assert figure is not None
    wrap(figure.suptitle(title), figure.get_figwidth() - 0.2)
    return figure
