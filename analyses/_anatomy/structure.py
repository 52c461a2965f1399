"""What an FFN is made of: its three steps, its blindness to other positions, and its share of the weights."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from _common import Study
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import ffnmem
from _anatomy.claim import CHINESE, Claim, Models, short
from ffnmem.plot import BLUE, GREY, ORANGE, axes, themed

SENTENCE, WORD = "我爱吃苹果", "苹果"
PARTS = {
    "ffn": ["ffn"],
    "blocks": ["ffn", "attention", "norms"],
    "all": ["ffn", "attention", "norms", "embeddings"],
}


def three_steps(study: Study, models: Models) -> Claim:
    model = models[CHINESE]
    table = ffnmem.walk_ffn(model, SENTENCE, study.pick(WORD, quick=SENTENCE))
    study.run.figure("walk", ffnmem.plot.ffn_walk, table)
    last = table[table["position"] == table["position"].max()]
    stage = {name: rows["value"].to_numpy() for name, rows in last.groupby("stage")}
    layer, fires = int(last["layer"].iloc[0]), stage["activation"] > 0
    values = model.values(layer).float().cpu().numpy()
    loud, quiet = (np.linalg.norm(stage["activation"][part] @ values[part]) for part in (fires, ~fires))
    sizes = [len(stage[name]) for name in ("input", "expansion", "contraction")]
    tests = {
        "the vector widens and then returns to its width": sizes[1] > sizes[0] == sizes[2],
        "under a quarter of the neurons fire": fires.mean() < 0.25,
        "the neurons that fire write more than all the others": loud > quiet,
    }
    text = (
        f"In {SENTENCE}, layer {layer} of {short(CHINESE)} takes the {sizes[0]:,} numbers of "
        f"{last['token'].iloc[0]} to {sizes[1]:,}. GELU leaves {fires.sum():,} of them above zero "
        f"({fires.mean():.1%}), and the values bring them back to {sizes[2]:,}. The result, of norm "
        f"{np.linalg.norm(stage['contraction']):.1f}, is added to a stream of norm "
        f"{np.linalg.norm(stage['stream']):.1f}. GELU is no perfect filter: the firing neurons write a "
        f"vector of norm {loud:.1f}, and the small negative activations of the others one of {quiet:.1f}."
    )
    return Claim("An FFN expands, filters and contracts", tests, [text], ["walk"])


def positions_alone(study: Study, models: Models) -> Claim:
    model = models[CHINESE]
    sentence = ffnmem.tokenize(model, SENTENCE)[0]
    count = len(sentence)
    noise = torch.randn(model.d_model, generator=torch.Generator().manual_seed(0))
    moved = {}
    for name, into, out in (("FFN", "ffn_input", "ffn"), ("Attention", "input", "attention")):
        before = ffnmem.hidden_states(model, sentence, out)[0][:, None]
        after = before.repeat(1, count, 1, 1)
        for layer, at in np.ndindex(model.n_layers, count):
            with ffnmem.applied(model, ffnmem.Steer(0.5 * noise, layer=layer, site=into, at=at)):
                after[layer, at] = ffnmem.hidden_states(model, sentence, out)[0][layer]
        moved[name] = ((after - before).norm(dim=-1) / before.norm(dim=-1)).numpy()
    study.run.figure("positions", draw_positions(moved, sentence.tokens))
    others = {name: change[:, ~np.eye(count, dtype=bool)] for name, change in moved.items()}
    tests = {
        "no FFN affects another position": others["FFN"].max() < 1e-5,
        "every attention layer affects other positions": others["Attention"].max(1).min() > 1e-3,
    }
    text = (
        f"Noise was added to a sub-layer's input at one position of {SENTENCE}, for each position and "
        f"layer. The FFN's output there moved by {np.diagonal(moved['FFN'], axis1=1, axis2=2).mean():.0%} "
        f"of its norm on average, and elsewhere by at most {others['FFN'].max():.1g}. Attention's output at "
        f"the other positions moved by {others['Attention'].mean():.1%} on average."
    )
    return Claim("An FFN treats each position alone", tests, [text], ["positions"])


@themed
def draw_positions(moved: dict[str, np.ndarray], tokens: tuple[str, ...]) -> Figure:
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.9))
    for ax, (name, change) in zip(panels, moved.items(), strict=True):
        percent = 100 * change.mean(0)
        ax.imshow(percent, vmin=0, vmax=100)
        for (row, column), value in np.ndenumerate(percent):
            colour = "white" if value > 60 else "black"
            ax.text(column, row, f"{value:.0f}", ha="center", va="center", color=colour)
        ax.set_xticks(range(len(tokens)), tokens)
        ax.set_yticks(range(len(tokens)), tokens)
        ax.set(title=name, xlabel="Output read at", ylabel="Input disturbed at")
    figure.suptitle("Change of a sub-layer's output (% of its norm, mean over layers)")
    return figure


def parameters(study: Study, models: Models) -> Claim:
    rows = []
    for name, model in models.items():
        # A graft counts the parameters that it takes.
        fact = ffnmem.Fact("a", "a")
        counts = {
            label: ffnmem.graft(model, fact, model, parts=parts)["parameters"][0]
            for label, parts in PARTS.items()
        }
        rows.append({"model": short(name), **counts})
    table = pd.DataFrame(rows).eval("share_of_block = ffn / blocks").eval("share_of_model = ffn / all")
    study.run.save("parameter_counts", table, summary=True)
    study.run.figure("parameters", draw_parameters(table))
    block, whole = table["share_of_block"], table["share_of_model"]
    text = (
        f"The FFN holds {block.min():.0%} to {block.max():.0%} of a block's parameters in these {len(table)} "
        f"models. Once the embeddings are counted it holds {whole.min():.0%} to {whole.max():.0%}."
    )
    tests = {"the FFN is over half of a block in every model": block.min() > 0.5}
    return Claim(
        "An FFN holds most of a block's parameters", tests, [text], ["parameters", "parameter_counts"]
    )


@themed
def draw_parameters(table: pd.DataFrame) -> Axes:
    ax, left = axes(None, size=(7, 2.8)), 0
    parts = {
        ("FFNs", BLUE): table["ffn"],
        ("Attention and norms", ORANGE): table["blocks"] - table["ffn"],
        ("Embeddings and head", GREY): table["all"] - table["blocks"],
    }
    for (label, colour), count in parts.items():
        bars = ax.barh(table["model"], count / 1e6, left=left, color=colour, label=label)
        ax.bar_label(bars, fmt="%.0f", label_type="center", color="white" if colour == BLUE else "black")
        left = left + count / 1e6
    ax.invert_yaxis()
    ax.set(xlabel="Parameters (millions)", title="Where the parameters are")
    ax.figure.legend(loc="outside lower center", ncols=3)
    return ax
