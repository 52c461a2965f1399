"""Ranks and predictions as a model would write them: token by token, each after its own earlier ones."""

from collections.abc import Sequence
from dataclasses import replace

from ffnmem.engine.batches import batches
from ffnmem.engine.decoding import continuations
from ffnmem.engine.variants import Outcome, Variant
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt


def as_written(model: Model, prompts: Sequence[Prompt], outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Copies of the outcomes, with the `rank` and `prediction` that greedy decoding gives.

    The outcomes must have been run with `ranks=True`. In that single pass a causal model sees the answer's
    true earlier tokens (teacher forcing), and a masked model sees only masks, so the top tokens may spell
    something that the model would never generate. Here `prediction` is generated, and rank 1 means that the
    prediction is the answer or an alias. Probabilities are left as they are. Call this function under the
    same interventions as produced the outcomes.
    """
    found = [replace(outcome) for outcome in outcomes]
    pairs = list(zip(prompts, found, strict=True))
    if model.masked:
        _rerank(model, [(p, own) for p, own in pairs if any(len(side.targets) > 1 for side in _answers(p))])
    by_length: dict[int, list[tuple[Prompt, Outcome]]] = {}
    for prompt, outcome in pairs:
        if outcome.rank > 1 and not is_generated(model, prompt, outcome):
            by_length.setdefault(len(outcome.prediction), []).append((prompt, outcome))
    for length, group in by_length.items():
        written = continuations(model, [prompt for prompt, _ in group], length)
        for (_, outcome), ids in zip(group, written, strict=True):
            outcome.prediction = tuple(ids)
    return found


def is_generated(model: Model, prompt: Prompt, outcome: Outcome) -> bool:
    """Whether one pass has shown what greedy writing gives, so that `as_written` would change nothing."""
    if model.masked:
        return all(len(side.targets) == 1 for side in _answers(prompt))
    return outcome.rank == 1 or all(outcome.prediction[:-1] == s.targets[:-1] for s in _answers(prompt))


def mask_by_mask(model: Model, steps: Sequence[tuple[Prompt, int]]) -> list[tuple[int, float]]:
    """The rank and log-probability of each prompt's n-th answer token, with the earlier ones filled in."""
    asked = {}
    for prompt, n in steps:
        filled = dict(zip(prompt.answer[:n], prompt.targets, strict=False))
        asked[replace(prompt, ids=tuple(filled.get(p, token) for p, token in enumerate(prompt.ids)))] = n
    found = {}
    for batch in batches(model, sorted(asked, key=len)):
        outcomes = batch.run(map(Variant, batch.prompts), distribution=True)
        for prompt, outcome in zip(batch.prompts, outcomes, strict=True):
            assert outcome.log_probs is not None
            row, target = outcome.log_probs[asked[prompt]], prompt.targets[asked[prompt]]
            ahead = max(int((row > row[target]).sum()), int(row.argmax()) != target)
            found[prompt] = 1 + ahead, float(row[target])
    return [found[prompt] for prompt in asked]


def _answers(prompt: Prompt) -> Sequence[Prompt]:
    return prompt.sides[: len(prompt.sides) - prompt.contested]


def _rerank(model: Model, pairs: Sequence[tuple[Prompt, Outcome]]) -> None:
    steps: list[tuple[Prompt, int]] = []
    for prompt, outcome in pairs:
        first_known = not prompt.others and outcome.prediction[0] == prompt.targets[0]
        steps += [(side, n) for side in _answers(prompt) for n in range(first_known, len(side.targets))]
    worst: dict[Prompt, int] = {}
    for (side, _), (rank, _) in zip(steps, mask_by_mask(model, steps), strict=True):
        worst[side] = max(rank, worst.get(side, 1))
    for prompt, outcome in pairs:
        best = min(_answers(prompt), key=worst.__getitem__)
        outcome.rank, outcome.prediction = worst[best], best.targets
