"""The solver gives the papers' closed forms."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ffnmem.editing.least_squares import extended, solve


def problem(seed, count):
    generator = torch.Generator().manual_seed(seed)
    text = torch.randn(200, 24, generator=generator) * torch.linspace(0.2, 3, 24) + 0.3
    moment = text.T @ text / len(text)
    return torch.randn(count, 24, generator=generator), moment, torch.linalg.cholesky(moment)


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(1, 6))
def test_with_no_caution_each_key_gets_its_target_at_the_least_cost(seed, count):
    keys, moment, root = problem(seed, count)
    found = solve(keys, root)
    torch.testing.assert_close(keys @ found, torch.eye(count), atol=0.02, rtol=0)
    ignoring_text = torch.linalg.pinv(keys)
    assert (found.T @ moment @ found).trace() < (ignoring_text.T @ moment @ ignoring_text).trace()


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(1, 40))
def test_with_caution_it_is_memits_update(seed, count):
    keys, moment, root = problem(seed, count)
    keys = keys / (keys @ moment.inverse() * keys).sum(1, keepdim=True).sqrt()
    expected = torch.linalg.solve(0.5 * moment + keys.T @ keys, keys.T)
    torch.testing.assert_close(solve(keys, root, caution=0.5), expected, atol=2e-3, rtol=1e-2)


def test_a_spared_key_is_left_almost_alone():
    root = problem(0, 2)[2]
    keys = root.T[:2]  # orthonormal once whitened
    key, near = keys[:1], 0.8 * keys[:1] + 0.6 * keys[1:]
    assert near @ solve(key, root) > 0.7
    spared = solve(key, root, spared=near)
    assert near @ spared < 0.25
    assert abs(key @ spared - 1) < 1e-3
    torch.testing.assert_close(solve(key, root, spared=key + 0.01 * keys[1:]), solve(key, root))


def test_equal_keys_share_their_targets():
    keys, _, root = problem(0, 1)
    torch.testing.assert_close(
        keys @ solve(keys.repeat(2, 1), root), torch.full((1, 2), 0.5), atol=1e-3, rtol=0
    )


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(1, 5))
def test_solving_in_two_steps_equals_solving_at_once(seed, first, second):
    keys, _, root = problem(seed, first + second)
    old, new = keys.split([first, second])
    targets = torch.eye(len(keys))
    update = extended(None, old, solve(old, root, caution=0.1), targets[:first])
    update = extended(update, new, solve(new, root, caution=0.1, earlier=old), targets[first:])
    torch.testing.assert_close(update.keys @ update.values, solve(keys, root, caution=0.1), atol=2e-3, rtol=0)
    assert torch.equal(update.activations, keys)
