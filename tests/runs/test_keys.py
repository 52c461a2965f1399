"""A chunk is reused when nothing that it depends on has changed, and only then."""

import importlib
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import ffnmem
from ffnmem.runs import installation, source
from ffnmem.runs.keys import UNHASHABLE, digest
from tests.runs.stand_ins import FACTS, StandIn, computed, draw

SCRIPT = """
import argparse, functools, pathlib
import pandas as pd, torch, ffnmem, my_helpers
from my_helpers import cached

args, TENSOR, SERIES, ORDER = argparse.Namespace(k=0), torch.zeros(2), pd.Series([0]), {"a": 1, "b": 2}
CHECKED, FILE = [0], None

class Settings:
    level = 0

@ffnmem.splits()
def verb(model, facts, *, option, held_out, folder):
    model.seen += facts
    assert (checked := CHECKED[0]) >= 0
    found = [model.fingerprint(), option, args.k, TENSOR.tolist(), SERIES[0], list(ORDER), checked]
    found += [Settings.level, my_helpers.K, cached.__wrapped__(), torch.__version__]
    found += [pathlib.Path(file).read_text() for file in (held_out, FILE, folder / "inner.txt")]
    return pd.DataFrame({"fact": [fact.id for fact in facts], "found": str(found)})
"""
HELPERS = "import functools\nK = 0\n@functools.cache\ndef cached(n=0):\n    return n\n"


class Intervened(StandIn):
    in_force = 0

    def fingerprint(self):
        return f"{self.weights} {self.in_force}"


class World:
    """A script and its inputs. Each change sets one input to the n-th of its values."""

    def __init__(self, folder, patch):
        self.folder, self.model = folder, Intervened()
        (folder / "my_script.py").write_text(SCRIPT)
        (folder / "my_helpers.py").write_text(HELPERS)
        (folder / "data").mkdir()
        patch.syspath_prepend(folder)
        self.script = script = importlib.import_module("my_script")
        script.FILE = str(folder / "global.txt")
        self.options = {"held_out": str(folder / "held_out.txt"), "folder": folder / "data"}
        self.changes = {
            "option": lambda n: self.options.update(option=n),
            "namespace": lambda n: setattr(script.args, "k", n),
            "tensor": lambda n: script.TENSOR.fill_(n),
            "series": lambda n: setattr(script, "SERIES", pd.Series([n])),
            "dict order": lambda n: setattr(script, "ORDER", dict(sorted(script.ORDER.items(), reverse=n))),
            "in an assert": lambda n: setattr(script, "CHECKED", [n]),
            "class attribute": lambda n: setattr(script.Settings, "level", n),
            "helper module": lambda n: setattr(script.my_helpers, "K", n),
            "cached helper": lambda n: setattr(script.cached.__wrapped__, "__defaults__", (n,)),
            "file argument": lambda n: (folder / "held_out.txt").write_text(str(n)),
            "global file": lambda n: (folder / "global.txt").write_text(str(n)),
            "folder": lambda n: (folder / "data/inner.txt").write_text("x" * n),
            "weights": lambda n: setattr(self.model, "weights", n),
            "intervention": lambda n: setattr(self.model, "in_force", n),
            "version": lambda n: patch.setattr(torch, "__version__", f"9.{n}"),
        }

    def computed(self):
        self.model.seen = []
        return computed(
            self.folder / "run", model=self.model, facts=FACTS[:2], verb=self.script.verb, **self.options
        )


@pytest.fixture
def world(tmp_path, monkeypatch):
    made = World(tmp_path, monkeypatch)
    for change in made.changes.values():
        change(0)
    yield made
    del sys.modules["my_script"], sys.modules["my_helpers"]


def test_each_input_counts_and_nothing_else_does(world):
    assert world.computed() == 2
    for name, change in world.changes.items():
        change(1)
        assert (name, world.computed(), world.computed()) == (name, 2, 0)


def test_a_table_equals_the_direct_calls_after_any_changes(world):
    @settings(max_examples=15)
    @given(
        st.lists(st.tuples(st.sampled_from(list(world.changes)), st.integers(0, 1)), min_size=2, max_size=4)
    )
    def check(steps):
        for name, value in steps:
            world.changes[name](value)
            world.computed()

    check()


def test_real_weights_and_a_held_out_file_count(tiny_folder, tmp_path):
    model, run = ffnmem.load_model(tiny_folder("gpt2"), device="cpu"), ffnmem.Run(tmp_path / "run")

    def verb(model, held_out):
        return ffnmem.score(model, [ffnmem.Fact(text, "Paris") for text in ffnmem.read_corpus(held_out)])

    for text, factor in [("It is", 1), ("It was", 1), ("It was", 0)]:
        (file := tmp_path / "held_out.txt").write_text(text)
        model.values(1).mul_(factor)
        assert_frame_equal(run.table("t", verb, model, str(file)), verb(model, file))


def test_options_and_closures_count_by_content(tmp_path, monkeypatch):
    def closed_over(seeds):
        return lambda model, facts: draw(model, facts, seed=seeds[0])

    for options in (
        lambda n: {"verb": closed_over([n])},
        lambda n: {"verb": partial(draw, seed=n)},
        lambda n: {"neurons": pd.DataFrame({"neuron": [*range(5000), n], "fact": "a"})},
        lambda n: {"neurons": pd.DataFrame({"kind": pd.Categorical(["a"], ["a", str(n)])})},
        lambda n: {"vector": torch.full((2,), n, dtype=torch.bfloat16)},
    ):
        assert [computed(tmp_path, **options(n)) for n in (1, 2, 1)] == [len(FACTS), len(FACTS), 0]


def test_a_word_counts_as_a_folder_unless_the_run_is_in_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    assert [computed("out/run", source="data", site="out", word=".") for _ in range(2)] == [len(FACTS), 0]
    Path("data/new.txt").touch()
    assert computed("out/run", source="data", site="out", word=".") == len(FACTS)


def test_what_cant_be_hashed_is_computed_each_time(tmp_path, caplog):
    assert [computed(tmp_path, lock=threading.Lock()) for _ in range(2)] == [len(FACTS)] * 2
    assert "can't resume" in caplog.text


def test_an_upgrade_computes_anew(tmp_path, monkeypatch):
    computed(tmp_path)
    monkeypatch.setitem(installation.versions(), "transformers", "99")
    assert computed(tmp_path) == len(FACTS)


@pytest.mark.parametrize(
    ("changed", "again"),
    [("model/engine.py", len(FACTS)), ("facts/data/names.csv", len(FACTS)), ("plot/theme.py", 0)],
)
def test_chunks_made_after_an_edit_of_the_source_belong_to_that_process(
    tmp_path, monkeypatch, changed, again
):
    package = shutil.copytree(source.PACKAGE, tmp_path / "ffnmem", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(source, "PACKAGE", package)
    computed(tmp_path / "run")
    (package / changed).write_text("# another commit")
    assert computed(tmp_path / "run") == again
    monkeypatch.setattr(source, "IMPORTED", source._on_disk())  # as in the next process
    assert computed(tmp_path / "run") == again


HASHED = """
import dataclasses, enum, functools, re
import numpy as np, pandas as pd, ffnmem, my_helpers
from ffnmem.runs.keys import digest

class Kind(enum.Enum):
    A = 1

@dataclasses.dataclass
class Result:
    names: frozenset = frozenset("abcdef")

    @functools.cached_property
    def summary(self):
        return even(2)

def even(n):
    return n == 0 or odd(n - 1)

def odd(n):
    return n in {"x", "y", "z"} or even(n - 1)

TABLE, RNG = pd.DataFrame({"fact": ["a", None], "ids": [[1], []]}), np.random.default_rng(0)

@ffnmem.splits(together=lambda fact: fact.relation)
def verb(model, facts: list[ffnmem.Fact], pattern=re.compile("a")) -> Result:
    return Result(), Kind.A, TABLE, RNG, my_helpers.cached(), ffnmem.score

print(digest(verb))
"""


def test_a_new_process_gets_the_same_key_although_the_script_has_grown(tmp_path):
    (tmp_path / "my_helpers.py").write_text(HELPERS)
    keys = set()
    for seed, preamble in enumerate(["", "import ffnmem.plot\nTITLE = 'a'\n"]):
        (tmp_path / "script.py").write_text(preamble + HASHED)
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        keys.add(
            subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment, text=True)
        )
    (key,) = keys
    assert not key.startswith(UNHASHABLE)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.text("ab", max_size=2) | st.binary(max_size=1),
    lambda inner: (
        st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(st.text("ab", max_size=1), inner)
    ),
    max_leaves=4,
)


@given(VALUES, VALUES)
def test_plain_values_share_a_hash_only_if_they_are_the_same(first, second):
    assert (digest(first) == digest(second)) == (repr(first) == repr(second))
