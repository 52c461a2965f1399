"""Adaptive integration of p's gradient along each layer's path, checked against the change in p itself."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from numpy.linalg import norm

LOOSEST = 0.015
_LEFT_SUM_SHARE = 0.6
NARROWEST_PANEL = 2**-9
MOST_PANELS_A_LAYER = 32
# Measured on BERT and GPT-2: a rule's error as a share of its distance from the rule of one point fewer.
_TRAPEZOID_SHARE, _SIMPSON_SHARE = 0.25, 0.1
# A gap is a sum over all neurons, so it overstates the length of the error.
_GAP_SHARE = 0.4

# Each layer's scores, and the probability with that layer zeroed.
Integral = tuple[Float[ndarray, "layer place neuron"], Float[ndarray, " layer"]]


@dataclass(frozen=True)
class Point:
    """With a layer's activations a multiplied by `scale`: the probability, and each neuron's a · ∂p/∂a."""

    scale: float
    prob: float
    slopes: Float[ndarray, "place neuron"]


@dataclass(frozen=True, eq=False)
class Panel:
    """A stretch of a layer's path: a trapezoid through two points, or Simpson's parabola through three."""

    layer: int
    points: Sequence[Point]
    integral: Float[ndarray, "place neuron"]
    error: float

    @property
    def width(self) -> float:
        return self.points[-1].scale - self.points[0].scale

    def midpoints(self) -> list[float]:
        return [(a.scale + b.scale) / 2 for a, b in pairwise(self.points)]

    def refined(self, middles: Iterator[Point], noise: float) -> list["Panel"]:
        return [_panel(self.layer, (a, next(middles), b), noise) for a, b in pairwise(self.points)]


def _panel(layer: int, points: Sequence[Point], noise: float) -> Panel:
    """Integrate between the points, and estimate the error's length. `noise` is p's relative rounding error.

    Between neighbouring points the scores must add up to the change in p. Errors can cancel in that sum, so
    the distance from a cruder rule counts too.
    """
    first, last = points[0], points[-1]
    width = last.scale - first.scale
    integral = width / 2 * (first.slopes + last.slopes)
    if len(points) == 2:
        sums, distance = [integral.sum()], _TRAPEZOID_SHARE * norm(integral - width * last.slopes)
    else:
        correction = 2 / 3 * (width * points[1].slopes - integral)
        integral = integral + correction
        tilt = width / 8 * (last.slopes - first.slopes).sum()
        sums = [integral.sum() / 2 - tilt, integral.sum() / 2 + tilt]
        # Where the parabola is far from the line, the path is rough and the parabola may be no better.
        roughness = norm(correction) / max(norm(integral), norm(correction), np.finfo(float).tiny)
        distance = max(_SIMPSON_SHARE, roughness) * norm(correction)
    gap = np.abs(np.diff([point.prob for point in points]) - sums).max()
    gap -= noise * max(point.prob for point in points)
    return Panel(layer, points, integral, float(max(_GAP_SHARE * gap, distance)))


def integrate(
    ends: Sequence[Point], tolerance: float | None, noise: float
) -> Generator[list[tuple[int, float]], list[Point], Integral]:
    """Given each layer's point at 1, ask for (layer, scale) points in rounds.

    Panels are refined until the estimated error is within `tolerance` of the length of all the scores. By
    default that is 0.6 of what a left sum over 20 points would be off by, and at most 1.5%.
    """
    starts = yield [(layer, 0.0) for layer in range(len(ends))]
    panels = [_panel(layer, pair, noise) for layer, pair in enumerate(zip(starts, ends, strict=True))]
    left_sum_error = norm([norm(end.slopes - start.slopes) for start, end in zip(starts, ends, strict=True)]) / 40
    while True:
        length = norm(_by_layer(panels))
        allowed = min(LOOSEST * length, _LEFT_SUM_SHARE * left_sum_error) if tolerance is None else tolerance * length
        rough = _worst(panels, allowed, len(ends))
        if not rough:
            return _by_layer(panels), np.array([start.prob for start in starts])
        middles = iter((yield [(one.layer, scale) for one in rough for scale in one.midpoints()]))
        panels = [one for one in panels if one not in rough]
        panels += [part for one in rough for part in one.refined(middles, noise)]


def _by_layer(panels: Sequence[Panel]) -> Float[ndarray, "layer place neuron"]:
    total = np.zeros((1 + max(one.layer for one in panels), *panels[0].integral.shape))
    for one in panels:
        total[one.layer] += one.integral
    return total


def _worst(panels: Sequence[Panel], allowed: float, n_layers: int) -> list[Panel]:
    """The panels to refine so that the others' errors are within `allowed`. Late layers cost least."""
    counts = Counter(one.layer for one in panels)
    open_ = [p for p in panels if p.width > NARROWEST_PANEL and counts[p.layer] < MOST_PANELS_A_LAYER]
    open_.sort(key=lambda p: p.error**2 / (len(p.midpoints()) * (n_layers - p.layer + 1)))
    within = np.cumsum([p.error**2 for p in open_]) <= allowed**2
    return open_[within.sum() :]
