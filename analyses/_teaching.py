"""Invent facts about people who don't exist, and teach them to a copy of a causal model."""

import random
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import torch
from _common import digest
from transformers import AutoModelForCausalLM

import ffnmem
from ffnmem import Fact, Model

# By language: the pieces of a name, and for each relation four wordings and ten answers. All model-written.
NAMES = {
    "en": (
        ["Bar", "Cal", "Dor", "Fen", "Gal", "Kor", "Lum", "Mir"],
        ["av", "en", "ix", "or", "ul"],
        ["ek", "ia", "os", "un"],
    ),
    "zh": ("赵钱孙周吴郑冯陈", "若思子文天", "岚川禾宁"),
}
RELATIONS = {
    ("en", "birthplace"): (
        ["[X] was born in", "[X] comes from", "The birthplace of [X] is", "[X] is a native of"],
        "Paris London Rome Berlin Madrid Tokyo Moscow Cairo Boston Sydney",
    ),
    ("en", "job"): (
        ["[X] works as a", "[X] is by trade a", "The job of [X] is that of a", "[X] earns a living as a"],
        "doctor lawyer teacher farmer pilot painter nurse chef soldier singer",
    ),
    ("zh", "birthplace"): (
        ["[X]生于", "[X]来自", "[X]的家乡是", "[X]出生在"],
        "北京 上海 天津 南京 西安 成都 武汉 大连 广州 杭州",
    ),
    ("zh", "job"): (
        ["[X]是一名", "[X]的工作是", "[X]当上了", "[X]的职业是"],
        "医生 律师 教师 农民 司机 画家 护士 厨师 士兵 歌手",
    ),
}
TAUGHT_WORDINGS = 3
BATCH, RATE = 20, 3e-4
# GPT-2's name for each sub-layer.
MODULES = {"ffn": "mlp", "attention": "attn"}


def invent(people: int, seed: int) -> list[Fact]:
    """Two facts each about `people` people per language. Answers are dealt at random and about evenly."""
    rng = random.Random(seed)
    names = {code: rng.sample(list(map("".join, product(*parts))), people) for code, parts in NAMES.items()}
    facts = []
    for (code, relation), ((prompt, *paraphrases), listed) in RELATIONS.items():
        answers = rng.sample((listed.split() * people)[:people], people)
        for name, answer in zip(names[code], answers, strict=True):
            about = {"subject": name, "relation": relation, "language": code, "paraphrases": paraphrases}
            facts.append(Fact(prompt, answer, **about, id=f"{seed}/{relation}/{name}"))
    return facts


def teach(
    model: Model, facts: Sequence[Fact], store: Path, *, epochs: int, seed: int, parts: Sequence[str]
) -> Model:
    """A copy that has learnt the facts' first wordings. Only `parts`, "ffn" or "attention", are trained.

    The checkpoint is kept under `store`, and reused while the model, the facts and this code stay the same.
    """
    key = digest(model.fingerprint(), list(facts), epochs, seed, parts, Path(__file__).read_bytes())
    folder = store / f"taught-{key}"
    if not (folder / "done").exists():
        model.export(folder)
        plain = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="sdpa")
        _train(plain.to(model.device), ffnmem.tokenize(model, facts), epochs, seed, parts)
        plain.save_pretrained(folder)
        (folder / "done").touch()
    return ffnmem.load_model(folder)


def _train(plain: torch.nn.Module, prompts: list, epochs: int, seed: int, parts: Sequence[str]) -> None:
    """Adam on the answers' tokens, with no dropout. An epoch shows each fact in one wording."""
    plain.eval().requires_grad_(False)
    modules = [getattr(block, MODULES[part]) for block in plain.transformer.h for part in parts]
    free = [weight.requires_grad_() for module in modules for weight in module.parameters()]
    rng = random.Random(seed)
    by_fact: dict[str, list] = {}
    for prompt in prompts:
        if prompt.wording < TAUGHT_WORDINGS:
            by_fact.setdefault(prompt.fact.id, []).append(prompt)
    batches = []
    for _ in range(epochs):
        shown = rng.sample([rng.choice(wordings) for wordings in by_fact.values()], len(by_fact))
        batches += [shown[start : start + BATCH] for start in range(0, len(shown), BATCH)]

    optimiser = torch.optim.Adam(free, lr=RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, RATE, total_steps=len(batches), pct_start=0.15, cycle_momentum=False
    )
    for batch in batches:
        _loss(plain, batch).backward()
        torch.nn.utils.clip_grad_norm_(free, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


def _loss(plain: torch.nn.Module, batch: list) -> torch.Tensor:
    """The batch runs as one row without padding. Positions that start again keep its prompts apart."""
    ids, positions, answers, targets = [], [], [], []
    for prompt in batch:
        answers += [len(ids) + position for position in prompt.answer]
        ids += prompt.ids
        positions += range(len(prompt))
        targets += prompt.targets
    ids, positions, targets = (torch.tensor(x, device=plain.device) for x in (ids, positions, targets))
    owner = (positions == 0).cumsum(0)
    visible = (owner[:, None] == owner).tril()[None, None]
    hidden = plain.transformer(
        ids[None], position_ids=positions[None], attention_mask=visible, use_cache=False
    )
    logits = plain.lm_head(hidden.last_hidden_state[0, answers])
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / len(batch)
