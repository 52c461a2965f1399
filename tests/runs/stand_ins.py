"""A model and a verb that need no torch, so that a test's subprocess starts quickly."""

from dataclasses import dataclass

import pandas as pd

from ffnmem import Fact, Run, splits
from ffnmem.splitting import seed_for

FACTS = [Fact(f"第{n}个", f"answer {n}", relation=f"r{n // 7}") for n in range(40)]


@dataclass
class StandIn:
    weights: int = 0
    name = "stand-in"
    revision = "0123456789abcdef"
    dtype = "float32"
    device = "cpu"

    def __post_init__(self):
        self.seen = []

    def fingerprint(self):
        return str(self.weights)


@splits()
def draw(model, facts, *, seed=0, **options):
    model.seen += facts
    values = [seed_for(seed + model.weights, fact.id) / 2**63 for fact in facts]
    return pd.DataFrame({"fact": [fact.id for fact in facts], "value": values, "ids": [[1, 2]] * len(facts)})


def computed(folder, /, *, model=None, facts=FACTS, verb=draw, **options):
    """How many facts a run had to compute. Its table must be the direct call's."""
    model = model or StandIn()
    table = Run(folder).table("t", verb, model, facts, **options)
    count = len(model.seen)
    pd.testing.assert_frame_equal(table, verb(model, facts, **options))
    return count
