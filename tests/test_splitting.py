from dataclasses import dataclass

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffnmem.splitting import concatenate, seed_for


@dataclass(frozen=True)
class Result:
    rows: pd.DataFrame
    k: int


def table(labels):
    return pd.DataFrame({"label": labels, "kind": pd.Categorical([label or "none" for label in labels])})


@given(
    st.lists(st.lists(st.sampled_from([None, "巴黎", "NA"]), max_size=3), min_size=1, max_size=4).filter(any)
)
def test_concatenated_chunks_have_the_types_of_the_whole(chunks):
    whole = table([label for chunk in chunks for label in chunk])
    pd.testing.assert_frame_equal(concatenate([table(chunk) for chunk in chunks]), whole)


def test_values_beside_the_tables_must_agree():
    merged = concatenate([Result(table(["a"]), 5), Result(table(["b"]), 5)])
    assert (list(merged.rows["label"]), merged.k) == (["a", "b"], 5)
    with pytest.raises(ValueError, match="disagree on 'k'"):
        concatenate([Result(table(["a"]), 5), Result(table(["b"]), 6)])


def test_seeds_differ_by_seed_and_name():
    seeds = [seed_for(0, "a"), seed_for(1, "a"), seed_for(0, "b"), seed_for(0, "a", "b"), seed_for(0, "ab")]
    assert len(set(seeds)) == 5
    assert seed_for(0, "a") == seeds[0]
    assert all(0 <= seed < 2**63 for seed in seeds)
