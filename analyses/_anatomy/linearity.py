"""What is left of a model once its FFNs are linear."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from _common import Study
from matplotlib.figure import Figure
from torch import Tensor

import ffnmem
from _anatomy.claim import CHINESE, CORPORA, ENGLISH, Claim, Models, language_of, short
from ffnmem import Fact, Model, collapse, hidden_states, linearized, tokenize
from ffnmem.plot import BLUE, GREY, themed

FIT_TEXTS, TEST_TEXTS = {"en": 30, "zh": 7}, {"en": 10, "zh": 3}
MOST_FACTS, PAIRS, PAIR_TOKENS = 60, 4, 16
STEPS = ("Unchanged", "Linear FFNs", "+ fixed attention weights", "+ fixed norm scales")


@ffnmem.splits(whole=True)
def what_survives(model: Model, facts: list[Fact], fit: pd.DataFrame, corpus: list[str]) -> pd.DataFrame:
    """The share of correct answers, and of correct masked tokens, with no FFN linear, one, or all."""
    passages = [p for p in tokenize(model, corpus, length=64, predict=True) if p.answer]
    targets = np.concatenate([passage.targets for passage in passages])

    def accuracy() -> dict[str, float]:
        last = torch.cat([states[-1] for states in hidden_states(model, passages, "residual", at="answer")])
        hits = ffnmem.unembed(model, last).argmax(1).numpy() == targets
        return {
            "facts": ffnmem.score(model, facts)["correct"].mean(),
            "text": hits.mean(),
            "masks": len(hits),
        }

    rows = [{"linear": "none", **accuracy()}]
    for layer in [*range(model.n_layers), None]:
        with linearized(model, fit, layer):
            rows.append({"linear": "all" if layer is None else str(layer), **accuracy()})
    return pd.DataFrame(rows)


def collapse_error(model: Model, fit: pd.DataFrame, text: str) -> float:
    """The largest relative difference between a linear FFN's output and that of its one matrix."""
    passage, errors = tokenize(model, text, length=PAIR_TOKENS)[0], []
    for layer in range(model.n_layers):
        with linearized(model, fit, layer):
            given, output = (
                hidden_states(model, passage, site, at=passage.body)[0][layer]
                for site in ("ffn_input", "ffn")
            )
        weight, bias = (part.cpu() for part in collapse(model, fit, layer))
        errors.append(((given @ weight + bias - output).norm() / output.norm()).item())
    return max(errors)


def bend(model: Model, fit: pd.DataFrame, ids: Tensor, step: int) -> float:
    """‖f((x + y)/2) − (f(x) + f(y))/2‖ ÷ ‖(f(x) − f(y))/2‖ over the blocks, which is 0 for an affine map."""
    blocks, ends = model.bridge.blocks, []
    with ExitStack() as stack, torch.no_grad():
        stack.enter_context(
            blocks[0].hook_in.register_forward_hook(lambda _, __, x: torch.stack([x[:2].mean(0), *x[:2]]))
        )
        stack.enter_context(blocks[-1].hook_out.register_forward_hook(lambda _, __, x: ends.append(x)))
        if step >= 1:
            stack.enter_context(linearized(model, fit))
        for block in blocks:
            for part in (block.attn.q, block.attn.k) if step >= 2 else ():
                hook = part.original_component.register_forward_hook(
                    lambda _, __, out: out[:1].expand_as(out)
                )
                stack.enter_context(hook)
            for norm in (block.ln1, block.ln2) if step >= 3 else ():
                stack.enter_context(norm.original_component.register_forward_hook(_with_first_scale))
        model.bridge(ids[[0, 1, 1]])
    middle, first, second = ends[0]
    return ((2 * middle - first - second).norm() / (first - second).norm()).item()


def _with_first_scale(norm: torch.nn.LayerNorm, inputs: tuple[Tensor], _output: Tensor) -> Tensor:
    centred = inputs[0] - inputs[0].mean(-1, keepdim=True)
    return (
        centred * (centred[:1].square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight + norm.bias
    )


def without_nonlinearity(study: Study, models: Models) -> Claim:
    survival, bends, errors, text = {}, {}, [], []
    for name in (ENGLISH, CHINESE):
        model, language, label = models[name], language_of(name), short(name)
        texts = study.corpus(
            CORPORA[language], language=language, limit=FIT_TEXTS[language] + TEST_TEXTS[language]
        )
        held = study.pick(TEST_TEXTS[language], quick=1)
        fit = study.run.table(f"{label} fit", ffnmem.fit_linear, model, texts[:-held])
        facts = [replace(fact, paraphrases=()) for fact in study.facts(language=language)]
        known = study.run.table(f"{label} known", ffnmem.knows, model, facts).query(
            "correct and not copyable"
        )
        right = [fact for fact in facts if fact.id in set(known["fact"])]
        chosen = [right[i] for i in np.random.default_rng(0).permutation(len(right))[:MOST_FACTS]] or facts[
            :2
        ]
        table = study.run.table(f"{label} survival", what_survives, model, chosen, fit, texts[-held:])
        survival[label] = table = table.set_index("linear")
        errors.append(collapse_error(model, fit, texts[-1]))
        full = [e.ids for e in tokenize(model, texts[-held:], length=PAIR_TOKENS) if len(e) == PAIR_TOKENS]
        pairs = torch.tensor(full[: 2 * PAIRS], device=model.device).unfold(0, 2, 2).mT
        bends[label] = [np.mean(list(map(partial(bend, model, fit, step=step), pairs))) for step in range(4)]
        alone = table.drop(["none", "all"])["facts"]
        text.append(
            f"{label} answers {len(right)} of {len(facts)} bundled facts correctly, copyable ones aside. Of "
            f"{len(chosen)} of them, {table['facts']['all']:.0%} stay correct with every FFN linear, and "
            f"{alone.min():.0%} to {alone.max():.0%} with one. Ordinary text suffers too: "
            f"{table['text']['none']:.0%} of {table['masks']['none']} masked tokens are right before, and "
            f"{table['text']['all']:.0%} with every FFN linear. A line explains {fit['r2'].mean():.0%} of an "
            "activation's variance on average."
        )
    bent = pd.DataFrame(bends, index=pd.Index(STEPS, name="model is"))
    study.run.save("bend", bent.reset_index(), summary=True)
    study.run.figure("linear", draw(survival, bent))
    tests = {
        "the FFN's two matrices collapse into one": max(errors) < 1e-3,
        "over half of the facts are lost": all(
            t["facts"]["all"] < 0.5 * t["facts"]["none"] for t in survival.values()
        ),
        "the whole model is then linear": bent.iloc[1].max() < 0.01,
    }
    opening = (
        "Each neuron's GELU was replaced by its least-squares line on the unchanged model's activations. "
        f"One square matrix and a bias then give the FFN's output to a relative error of {max(errors):.0e}. "
        "The lines are fitted on ordinary tokens, and act on special tokens too."
    )
    closing = (
        "An affine map takes the midpoint of two inputs to the midpoint of their outputs. The bend is the "
        f"miss, as a share of half the distance between the outputs, over {len(pairs)} pairs of embedded "
        f"texts. It is at least {bent.iloc[1].min():.2f} with linear FFNs, and {bent.iloc[2].min():.2f} "
        "once the softmax is held fixed as well. With the norms' scales fixed too it is at most "
        f"{bent.iloc[3].max():.0e}."
    )
    title = "Without its FFNs' nonlinearity, a model is linear and forgets its facts"
    return Claim(title, tests, [opening, *text, closing], ["linear", "bend"])


@themed
def draw(survival: dict[str, pd.DataFrame], bent: pd.DataFrame) -> Figure:
    figure, (*panels, right) = plt.subplots(3, figsize=(5.6, 6.6))
    for ax, (name, table) in zip(panels, survival.items(), strict=True):
        x = np.arange(len(table)) + 0.6 * (table.index == "all") - 0.6 * (table.index == "none")
        ax.bar(x - 0.2, 100 * table["facts"], 0.4, color=BLUE, label="Facts")
        ax.bar(x + 0.2, 100 * table["text"], 0.4, color=GREY, label="Masked tokens of text")
        ax.set_xticks(x, table.index)
        ax.set(title=name, xlabel="Layer whose FFN is linear", ylabel="Correct (%)", ylim=(0, 125))
        ax.legend(ncols=2, loc="upper right", borderaxespad=0)
    for number, name in enumerate(bent):
        bars = right.barh(np.arange(len(bent)) + 0.4 * number - 0.2, bent[name], 0.4, label=name)
        right.bar_label(bars, fmt="%.2g", padding=2)
    right.set_yticks(range(len(bent)), bent.index)
    right.invert_yaxis()
    right.margins(x=0.2)
    right.set(title="Distance from a linear map", xlabel="Bend (0 is linear)")
    right.legend(loc="lower right")
    return figure
