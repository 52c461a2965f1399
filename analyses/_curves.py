"""Each selector's effects on prompts that took no part in its choice, as more neurons are zeroed."""

import pandas as pd

import ffnmem
from ffnmem import Fact, Model
from ffnmem.localise.controls import Pool
from ffnmem.localise.gates import CleanGates, zeroing
from ffnmem.localise.locating import FACTS_AT_A_TIME, blocks, selector
from ffnmem.localise.verifying import Halves, Trial, halve, measure

SIZES = (1, 5, 20, 50, 200)
HEADLINE = 50
# The paper's scores without its thresholds, which would leave about four neurons.
SELECTORS = {
    "specific": {},
    "knowledge_neurons": {"threshold": 0.01, "share": 0.5, "min_prompts": 1, "target": None},
    "gradient": {},
    "random": {},
}
PROMPTS_A_TEST = {"paraphrase": 2, "same_relation": 3, "same_answer": 3}


@ffnmem.splits(fewest=FACTS_AT_A_TIME)
def curves(model: Model, facts: list[Fact], *, controls: list[Fact]) -> dict[str, pd.DataFrame]:
    """In `effects`, `choice` is the selector and `sample` is k. "headline" has every judging prompt."""
    pool, clean = Pool(model, controls, seed=0), CleanGates(model, "neurons")
    effects, places = [], []
    for block in blocks(model, facts, "Curves"):
        halves = [halve(pool, wordings) for wordings in block]
        targets = [half.choosing for half in halves]
        chosen = {
            name: selector(name, 1, 0, own)(clean, targets, max(SIZES)) for name, own in SELECTORS.items()
        }
        by_fact = {}
        for n, half in enumerate(halves):
            tests = half.unseen | half.controls
            units = {name: choices[n].units for name, choices in chosen.items()}
            trials = [
                Trial(name, test, zeroing(prompt, units[name][:k]), k)
                for name in SELECTORS
                for k in (SIZES[-2:] if name == "random" else SIZES)
                for test, count in PROMPTS_A_TEST.items()
                for prompt in tests.get(test, [])[:count]
            ]
            best = units["specific"][:HEADLINE]
            trials += [
                Trial("headline", test, zeroing(p, best), len(best)) for test in tests for p in tests[test]
            ]
            by_fact[half.fact] = trials
            places += [_places(model, half, name, units[name][:HEADLINE]) for name in list(SELECTORS)[:2]]
        effects.append(measure(model, by_fact))
    return {"effects": pd.concat(effects, ignore_index=True), "places": pd.concat(places, ignore_index=True)}


def _places(model: Model, half: Halves, name: str, units: list) -> pd.DataFrame:
    """The neurons' shares of their summed gradient × activation on an unseen wording, by layer and token."""
    prompt = next(iter(half.unseen.values()))[0]
    table = ffnmem.attribute(
        model, prompt.alone, method="gradient", at="all", top_k=None, by_position=True, neurons=units
    )
    roles = dict.fromkeys(prompt.subject, "subject") | dict.fromkeys(prompt.answer, "answer")
    table["role"] = table["position"].map(lambda position: roles.get(position, "other"))
    table["share"] = table["score"].abs() / table["score"].abs().sum()
    return table.groupby(["fact", "layer", "role"], as_index=False)["share"].sum().assign(selector=name)
