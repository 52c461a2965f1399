"""How many neurons fire, and which nonlinearity lets them die."""

import json
from itertools import product
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from _common import Study, digest
from _wording import listed
from matplotlib.figure import Figure

import ffnmem
from _anatomy import twins
from _anatomy.claim import CORPORA, Claim, Models, language_of, short
from ffnmem.plot import themed

TEXTS = {"en": 40, "zh": 10}
RATES = (0.003, 0.03, 0.1)
SEEDS, STEPS = 3, 600


@ffnmem.splits(whole=True)
def firing(model: ffnmem.Model, corpus: list[str]) -> pd.DataFrame:
    """By layer, the share of neurons that fire on a token, and that never do. A gated one fires when open."""
    counts = torch.zeros(model.n_layers, model.n_neurons)

    def count(passage: Any, values: torch.Tensor) -> int:
        # A causal model's first position is left out: its activations dwarf all others.
        own = [at for at in passage.body if at or model.masked]
        counts.add_((values[:, own] > 0).sum(1))
        return len(own)

    site = "gate" if "gate" in set(ffnmem.walk_ffn(model, "a", "a")["stage"]) else "neurons"
    tokens = sum(ffnmem.hidden_states(model, ffnmem.tokenize(model, corpus, length=256), site, each=count))
    shares = {"firing": counts.mean(1).numpy() / tokens, "never_fire": (counts == 0).float().mean(1).numpy()}
    return pd.DataFrame({"layer": range(model.n_layers), "tokens": tokens, **shares})


def trained_twins(study: Study, steps: int, seeds: int) -> pd.DataFrame:
    text, rows = "\n".join(study.corpus(CORPORA["en"])), []
    for rate, kind, seed in product(RATES, twins.KINDS, range(seeds)):
        key = digest(Path(twins.__file__).read_bytes(), text, kind, rate, seed, steps)
        saved = study.run.folder / "chunks" / "twins" / f"{key}.json"
        if not saved.exists():
            saved.parent.mkdir(parents=True, exist_ok=True)
            saved.write_text(json.dumps(twins.train_twin(text, kind, rate, seed, steps)))
        rows.append({"learning_rate": rate, "nonlinearity": kind, **json.loads(saved.read_text())})
    return pd.DataFrame(rows)


def few_fire(study: Study, models: Models) -> Claim:
    tables = {}
    for name, model in models.items():
        language = language_of(name)
        corpus = study.corpus(CORPORA[language], language=language, limit=TEXTS[language])
        tables[short(name)] = study.run.table(f"{short(name)} firing", firing, model, corpus)
    rates = pd.Series({name: table["firing"].mean() for name, table in tables.items()})
    steps, seeds = study.pick((STEPS, SEEDS), quick=(1, 1))
    trained = trained_twins(study, steps, seeds)
    means = trained.groupby(["learning_rate", "nonlinearity"], sort=False).mean()
    study.run.save("twins", means.reset_index(), summary=True)
    study.run.figure("firing", draw(tables, trained))

    most = means.groupby("nonlinearity", sort=False).max()

    def worst(column: str) -> str:
        return listed(f"{share:.0%} with {kind}" for kind, share in most[column].items())

    tests = {
        "under a quarter of the neurons fire in every pretrained model": rates.max() < 0.25,
        "ReLU neurons die": most.loc["ReLU", "dead"] > 0.01,
        "GELU and gated neurons keep a gradient": most.drop("ReLU")["dead"].max() < 0.01,
        "GELU and gated neurons keep firing": most.drop("ReLU")["never_fire"].max() < 0.01,
    }
    tokens, silent = (pd.concat(tables.values())[column] for column in ("tokens", "never_fire"))
    text = [
        "A neuron fires when the input of its nonlinearity is positive; in a gated FFN that is the gate. "
        "The share that fire on a token is "
        f"{listed(f'{rate:.0%} in {name}' for name, rate in rates.items())}. {silent.mean():.1%} of a "
        f"layer's neurons never fired in {tokens.min():,} to {tokens.max():,} tokens.",
        "None of these uses ReLU, so we trained tiny twin models that differ only in their nonlinearity. "
        f"They have {twins.LAYERS} layers of {twins.NEURONS} neurons, and learn the bytes of WikiText for "
        f"{steps} steps, with {seeds} seeds. A neuron is dead if its key gets exactly no gradient on "
        "held-out text, which for a smooth nonlinearity takes an underflow. At the worst of three learning "
        f"rates, the share that is dead is {worst('dead')}. The share that never fires is "
        f"{worst('never_fire')}.",
    ]
    return Claim("Few neurons fire, and only ReLU lets them die", tests, text, ["firing", "twins"])


@themed
def draw(tables: dict[str, pd.DataFrame], trained: pd.DataFrame) -> Figure:
    figure, panels = plt.subplot_mosaic("AA;BC", figsize=(6.4, 5.6))
    left, *right = panels.values()
    for (name, table), marker in zip(tables.items(), "os^Dv", strict=True):
        depth = table["layer"] / table["layer"].max()
        left.plot(depth, 100 * table["firing"], marker=marker, markersize=3, label=name)
    left.set(title="Pretrained: neurons that fire on a token", xlabel="Depth (0 first layer, 1 last)")
    left.set(ylabel="Neurons (%)", ylim=(0, 1.5 * left.get_ylim()[1]))
    left.legend(ncols=3, loc="upper left")
    for ax, column, title in zip(right, ("never_fire", "dead"), ("never firing", "no gradient"), strict=True):
        for number, (kind, rows) in enumerate(trained.groupby("nonlinearity", sort=False)):
            low, mean, high = (
                100 * rows.groupby("learning_rate")[column].agg(["min", "mean", "max"]).T.to_numpy()
            )
            error = np.abs([mean - low, high - mean])
            bars = ax.bar(np.arange(len(RATES)) + 0.28 * (number - 1), mean, 0.28, yerr=error, label=kind)
            ax.bar_label(bars, fmt="%.0f", fontsize=7)
        ax.set_xticks(range(len(RATES)), map(str, RATES))
        ax.set(title=f"Tiny models: {title}", xlabel="Learning rate")
        ax.set_ylim(0, 5 + 110 * trained["never_fire"].max())
        ax.set_ylabel("Neurons (%, range over seeds)")
    right[1].legend(loc="upper left")
    return figure
