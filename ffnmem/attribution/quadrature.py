"""Adaptive integration of p's gradient along each layer's path, checked against the change in p itself."""

from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from numpy.typing import ArrayLike

_LEFT_SUM_SHARE, _LOOSEST = 0.6, 0.015
_NARROWEST_PANEL, _MOST_PANELS_A_LAYER = 2**-16, 32
# Measured on BERT and GPT-2: a rule's error as a share of its distance from the rule of one point fewer.
_TRAPEZOID_SHARE, _SIMPSON_SHARE = 0.25, 0.1
# A gap is the difference between the change in p and the sum of the scores. Being a sum over all neurons, it
# overstates the Euclidean norm of the scores' errors, so only this share of it counts.
_GAP_SHARE = 0.4
# A panel this many times over the allowed error will need two rounds, and a round costs a pass.
_FAR = 5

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

    def wanted(self, allowed: float) -> list[float]:
        """The points that halve its steps or, if it is far from good enough, quarter them."""
        far = self.error > _FAR * allowed
        shares = (0.25, 0.5, 0.75) if far else (0.5,)
        return [a.scale + share * (b.scale - a.scale) for a, b in pairwise(self.points) for share in shares]

    def refined(self, more: Sequence[Point], noise: float) -> list["Panel"]:
        points = sorted([*self.points, *more], key=lambda point: point.scale)
        return [_panel(self.layer, points[i : i + 3], noise) for i in range(0, len(points) - 1, 2)]


def _panel(layer: int, points: Sequence[Point], noise: float) -> Panel:
    """Integrate between the points, and estimate the error's length. `noise` is p's relative rounding error.

    Between neighbouring points the scores must add up to the change in p. Errors can cancel in that sum, so
    the distance from a cruder rule counts too.
    """
    first, last = points[0], points[-1]
    width = last.scale - first.scale
    integral = width / 2 * (first.slopes + last.slopes)
    if len(points) == 2:
        sums, distance = [integral.sum()], _TRAPEZOID_SHARE * _length(integral - width * last.slopes)
    else:
        correction = 2 / 3 * (width * points[1].slopes - integral)
        integral = integral + correction
        tilt = width / 8 * (last.slopes - first.slopes).sum()
        sums = [integral.sum() / 2 - tilt, integral.sum() / 2 + tilt]
        # Where the parabola is far from the line, the path is rough and the parabola may be no better.
        size = _length(correction)
        distance = size and size * max(_SIMPSON_SHARE, size / max(_length(integral), size))
    gap = np.abs(np.diff([point.prob for point in points]) - sums).max()
    gap -= noise * max(abs(point.prob) for point in points)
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
    left_sum_error = _length([one.points[1].slopes - one.points[0].slopes for one in panels]) / (2 * 20)
    while True:
        length = _length(_by_layer(panels))
        allowed = min(_LOOSEST * length, _LEFT_SUM_SHARE * left_sum_error)
        allowed = allowed if tolerance is None else tolerance * length
        rough = _worst(panels, allowed, len(ends))
        if not rough:
            return _by_layer(panels), np.array([start.prob for start in starts])
        wanted = {one: one.wanted(allowed) for one in rough}
        found = iter((yield [(one.layer, scale) for one, scales in wanted.items() for scale in scales]))
        panels = [one for one in panels if one not in wanted]
        for one, scales in wanted.items():
            panels += one.refined(list(islice(found, len(scales))), noise)


def _length(scores: ArrayLike) -> float:
    return float(np.sqrt(np.square(scores).sum()))


def _by_layer(panels: Sequence[Panel]) -> Float[ndarray, "layer place neuron"]:
    total = np.zeros((1 + max(one.layer for one in panels), *panels[0].integral.shape))
    for one in panels:
        total[one.layer] += one.integral
    return total


def _worst(panels: Sequence[Panel], allowed: float, n_layers: int) -> list[Panel]:
    """The panels to refine so that the others' errors are within `allowed`. Late layers cost least."""
    counts = Counter(one.layer for one in panels)
    open_ = [p for p in panels if p.width > _NARROWEST_PANEL and counts[p.layer] < _MOST_PANELS_A_LAYER]
    open_.sort(key=lambda p: p.error**2 / ((len(p.points) - 1) * (n_layers - p.layer + 1)))
    within = np.cumsum([p.error**2 for p in open_]) <= allowed**2
    return open_[within.sum() :]
