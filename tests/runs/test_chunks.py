import pytest

from ffnmem.runs.chunks import Pace


@pytest.mark.parametrize(
    ("fixed", "each", "longest", "wasted"),
    [(0.05, 0.002, 5.1, 0.02), (0, 30, 60, 0), (0.5, 0.1, 26, 0.03), (70, 1, 211, 0.5)],
)
def test_chunks_last_seconds_and_outweigh_a_calls_fixed_cost(fixed, each, longest, wasted):
    pace, seconds = Pace(), []
    for _ in range(40):
        size = max(int(pace.budget), 1)
        seconds.append(fixed + size * each)
        pace.record(size, seconds[-1])
    assert 4.5 < seconds[-1] <= max(seconds) <= longest
    assert fixed * len(seconds) <= wasted * sum(seconds)
