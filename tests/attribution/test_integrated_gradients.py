from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ffnmem
from ffnmem.attribution.quadrature import Point, integrate
from tests.attribution.cases import ATS, FACTS, check_additive, distance, every_architecture, scored

METHOD = "integrated_gradients"


def plain_point(judge, prompt, positions, layer, scale):
    """The probability with a layer scaled, and its gradient in a gate on each (position, neuron)."""
    gates = []

    def gated(x):
        gates.append(torch.full_like(x[0, positions], scale, requires_grad=True))
        return x * torch.ones_like(x[0]).index_put((torch.tensor(positions),), gates[0])

    prob = judge.of(prompt, [("neurons", layer, gated)]).double().exp()
    logprob_slope = torch.autograd.grad(prob.log(), gates)[0]
    return prob.item(), prob.item() * logprob_slope.double()


def plain_sum(judge, prompt, positions, scales, weights):
    return torch.stack(
        [
            sum(
                w * plain_point(judge, prompt, positions, layer, s)[1]
                for s, w in zip(scales, weights, strict=True)
            )
            for layer in range(len(judge.blocks))
        ]
    )


@every_architecture
def test_steps_give_the_left_sum(architecture, tiny, oracle):
    def expected(prompt, positions):
        return plain_sum(oracle(architecture), prompt, positions, [0, 1 / 2], [1 / 2] * 2)

    check_additive(tiny(architecture), METHOD, expected, steps=2)


@every_architecture
def test_the_default_is_nearer_the_converged_integral_than_20_points(architecture, tiny, oracle):
    model, facts = tiny(architecture), FACTS[1:]
    ((prompt, positions, found),), ((*_, left),) = (scored(model, METHOD, facts, steps=n) for n in (None, 20))
    # Gemma 2's norm after the FFN undoes the scaling, so all of its path's change lies just above 0.
    nodes, power = (40, 4) if architecture == "gemma2" else (12, 1)
    points, weights = np.polynomial.legendre.leggauss(nodes)
    u = (points + 1) / 2
    scales, weights = u**power, weights / 2 * power * u ** (power - 1)
    truth = plain_sum(oracle(architecture), prompt, positions, scales, weights).sum(1, keepdim=True)
    assert distance(found, truth) < min(distance(left, truth), 0.02)
    ((*_, tight),) = scored(model, METHOD, facts, tolerance=1e-4)
    assert distance(tight, truth) < 2e-3


@pytest.mark.parametrize("architecture", ["qwen3", "roberta"])
@pytest.mark.parametrize(
    "options", [{"at": at} for at in ATS] + [{"by_position": True}, {"steps": 3}], ids=str
)
def test_the_gap_is_what_the_scores_lack_of_the_change(architecture, options, tiny, oracle):
    model = tiny(architecture)
    both = (scored(model, METHOD, FACTS[:1], column=column, **options) for column in ("score", "gap"))
    ((prompt, positions, scores),), ((*_, gaps),) = both
    at_one, *at_zero = (
        plain_point(oracle(architecture), prompt, positions, layer, scale)[0]
        for layer, scale in [(0, 1), (0, 0), (1, 0), (2, 0)]
    )
    change = at_one - torch.tensor(at_zero, dtype=torch.float64)
    assert distance(scores.sum((1, 2)) + gaps[:, 0, 0], change) < 1e-3
    assert (gaps.abs().max() < 0.05 * scores.norm()) == ("steps" not in options)


def test_an_answer_too_unlikely_for_float32_still_has_scores(tiny):
    fact = ffnmem.Fact("A", " ".join(["Paris Lima Oslo Rome"] * 5))
    assert ffnmem.score(tiny("gpt2"), fact)["prob"].item() < 1e-46
    assert (ffnmem.attribute(tiny("gpt2"), fact, method=METHOD, top_k=3)["score"] > 0).all()


def solve(paths, tolerance):
    """Integrate paths that give two neurons' contributions to p and their slopes. Counts the points."""

    @cache
    def point(layer, scale):
        parts, slopes = paths[layer](scale)
        counts[layer] += 1
        return Point(scale, sum(parts), np.array([slopes]))

    counts = [0] * len(paths)
    rule = integrate([point(layer, 1.0) for layer in range(len(paths))], tolerance, noise=0.0)
    asked = next(rule)
    with pytest.raises(StopIteration) as stop:
        while True:
            asked = rule.send([point(*step) for step in asked])
    return stop.value.value[0][:, 0], counts


@settings(max_examples=50)
@given(middle=st.floats(0.02, 0.98), steepness=st.floats(5, 100))
def test_points_go_only_to_the_rough_layer(middle, steepness):
    def cliff(x):
        y = np.tanh(steepness * (x - middle))
        return (y, x), (steepness * (1 - y * y), 1.0)

    def gentle(x):
        return (x, x * x / 100), (1.0, x / 50)

    found, counts = solve([gentle, cliff], tolerance=0.01)
    truth = np.array([np.subtract(path(1)[0], path(0)[0]) for path in (gentle, cliff)])
    assert np.linalg.norm(found - truth) < 0.03 * np.linalg.norm(truth)
    assert counts[0] == 2 < counts[1] < 60


def test_errors_that_cancel_in_the_gap_are_still_refined():
    found, _ = solve([lambda x: ((x**4, -(x**4)), (4 * x**3, -4 * x**3))], tolerance=0.01)
    assert found[0] == pytest.approx([1, -1], abs=0.01)


def test_a_jump_that_no_gradient_shows_ends_the_refinement():
    _, counts = solve([lambda x: ((x > 0.3, x), (0.0, 1.0))], tolerance=0.01)
    assert 2 < counts[0] < 100
