"""Which part of BERT tells the fruit from the company, and whether a few neurons can flip the sense."""

import tomllib
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from _common import Study
from matplotlib.figure import Figure
from torch import Tensor

import ffnmem
from _anatomy.claim import CHINESE, ENGLISH, Claim, Models, language_of, short
from ffnmem import Model, Span
from ffnmem.plot import BLUE, GREY, ORANGE, RED, themed

SENSES = tomllib.loads(Path(__file__).with_name("senses.toml").read_text("utf-8"))
SIZES, RANDOM_SETS = (10, 30, 100, 300, 1000), 2


def halves(data: dict) -> tuple[list[str], list[str]]:
    """Sentences to learn from and unseen ones. The first half of each is about the fruit."""
    return tuple(data["fruit"][start::2] + data["company"][start::2] for start in (0, 1))


def read_words(model: Model, sentences: list[str], word: str, site: str = "neurons") -> Tensor:
    """By sentence and layer, a site's mean over the word's tokens. Each sentence has the word once."""
    return torch.stack([x.mean(1) for x in ffnmem.hidden_states(model, sentences, site, at=Span(word))])


def leaning(learned: Tensor, states: Tensor) -> Tensor:
    """Where states lie on the line between the two senses' means: 1 at the fruit's, −1 at the company's."""
    fruit, company = (part.mean(0) for part in learned.chunk(2))
    axis = fruit - company
    return 2 * (states - (fruit + company) / 2) @ axis / axis.square().sum().clamp(min=1e-12)


@ffnmem.splits(whole=True)
def stages(model: Model, data: dict) -> pd.DataFrame:
    """How well the word's vector tells the unseen sentences' senses apart, from its embedding onwards."""
    learning, unseen = halves(data)
    sentences, table = learning + unseen, model.bridge.original_model.get_input_embeddings().weight.detach()
    words = [[p.ids[at] for at in p.positions(Span(data["word"]))] for p in ffnmem.tokenize(model, sentences)]
    states = {(-1, "static"): torch.stack([table[ids].mean(0).cpu() for ids in words])}
    middle, after = (read_words(model, sentences, data["word"], site) for site in ("middle", "residual"))
    for layer in range(model.n_layers):
        states |= {(layer, "attention"): middle[:, layer], (layer, "ffn"): after[:, layer]}
    rows = []
    for (layer, site), vectors in states.items():
        learned, tested = vectors[: len(learning)], vectors[len(learning) :]
        fruit, company = leaning(learned, tested).chunk(2)
        # A norm's gains inflate a few dimensions, which would decide every cosine.
        standard = (tested - learned.mean(0)) / learned.std(0).clamp(min=1e-6)
        unit = torch.nn.functional.normalize(standard, dim=1).chunk(2)
        within = np.mean(
            [((part @ part.T).sum() - len(part)) / (len(part) ** 2 - len(part)) for part in unit]
        )
        accuracy = torch.cat([fruit > 0, company <= 0]).float().mean().item()
        rows.append((layer, site, accuracy, float(within - (unit[0] @ unit[1].T).mean())))
    return pd.DataFrame(rows, columns=["layer", "site", "accuracy", "separation"])


@ffnmem.splits(whole=True)
def flips(model: Model, data: dict, neurons: pd.DataFrame, sizes: tuple[int, ...]) -> pd.DataFrame:
    """Give the first k neurons the other sense's mean at the word, and read the unseen sentences' senses."""
    learning, unseen = halves(data)
    activations = read_words(model, learning, data["word"])
    fruit, company = (part.mean(0) for part in activations.chunk(2))
    pairs, rng = neurons[["layer", "neuron"]].to_numpy(copy=True), np.random.default_rng(0)
    size = activations.abs().mean(0).numpy()
    sets = [("none", 0, pairs[:0])] + [("sense", k, pairs[:k]) for k in sizes]
    sets += [
        ("random", k, drawn)
        for k in sizes
        for drawn in ffnmem.matched_random(size, pairs[:k], RANDOM_SETS, rng)
    ]
    cues = [
        [p.ids[p.body[0]] for p in ffnmem.tokenize(model, data[f"{s}_cues"])] for s in ("fruit", "company")
    ]

    def patched(sentences: list[str], chosen: np.ndarray, means: Tensor) -> Tensor:
        at, shifts = Span(data["word"]), torch.zeros_like(means)
        shifts[*chosen.T] = means[*chosen.T]
        added = [ffnmem.Steer(shift, layer=n, site="neurons", at=at) for n, shift in enumerate(shifts)]
        with ffnmem.applied(model, [ffnmem.Scale(chosen, 0, at=at), *added]):
            return read_words(model, sentences, data["word"], "residual")[:, -1]

    def readings(sentences: list[str], chosen: np.ndarray) -> dict[str, Tensor]:
        half = len(sentences) // 2
        states = torch.cat(
            [patched(sentences[:half], chosen, company), patched(sentences[half:], chosen, fruit)]
        )
        logits = ffnmem.unembed(model, states)
        return {
            "vector": states,
            "head": (logits[:, cues[0]].mean(1) - logits[:, cues[1]].mean(1))[:, None],
        }

    learned, rows = readings(learning, pairs[:0]), []
    sign = torch.tensor([1, -1]).repeat_interleave(len(unseen) // 2)
    for choice, k, chosen in sets:
        found = readings(unseen, chosen)
        wrong = {
            name: (sign * leaning(learned[name], found[name]) < 0).float().mean().item() for name in found
        }
        rows.append({"neurons": choice, "k": k, **wrong})
    return pd.DataFrame(rows).groupby(["neurons", "k"], sort=False).mean().reset_index()


def tells_senses(study: Study, models: Models) -> Claim:
    results, text, passed, table = {}, [], [], study.run.table
    for name in (CHINESE, ENGLISH):
        model, label, data = models[name], short(name), SENSES[language_of(name)]
        if study.quick:
            word = {"zh": "水果", "en": "apple"}[language_of(name)]
            few = {
                sense: [s.replace(data["word"], word) for s in data[sense][:4]]
                for sense in ("fruit", "company")
            }
            data = data | few | {"word": word}
        sizes, (learning, unseen) = study.pick(SIZES, quick=(2, 4)), halves(data)
        fruit, company = learning[: len(learning) // 2], learning[len(learning) // 2 :]
        neurons = table(
            f"{label} neurons", ffnmem.contrast, model, fruit, company, word=data["word"], top_k=sizes[-1]
        )
        staged = table(f"{label} stages", stages, model, data)
        flipped = table(f"{label} flips", flips, model, data, neurons, sizes)
        results[f"{data['word']} in {label}"] = staged, flipped
        study.run.figure(
            f"sense_neurons_{language_of(name)}",
            ffnmem.plot.contrast,
            neurons,
            count=12,
            labels=("Fruit", "Company"),
        )

        added = staged["separation"].diff().groupby(staged["site"]).sum()
        own, random = (flipped[flipped["neurons"] == choice].set_index("k") for choice in ("sense", "random"))
        enough = own.index[own[["vector", "head"]].min(axis=1) > 0.5]
        k, best = enough[0] if len(enough) else sizes[-1], neurons.iloc[0]
        accuracy, before = staged["accuracy"], flipped.iloc[0]
        passed.append(
            [
                accuracy.iloc[-1] > 0.9 > accuracy[0],
                best["p_value"] < 0.05,
                len(enough) > 0 and random.loc[k, ["vector", "head"]].max() < 0.25,
                added["ffn"] > added["attention"],
                accuracy[1] <= 0.9,
            ]
        )
        text.append(
            f"For {data['word']}, the static embedding gets {accuracy[0]:.0%} of {len(unseen)} unseen "
            f"sentences right, the vector after the first attention {accuracy[1]:.0%}, after the first FFN "
            f"{accuracy[2]:.0%}, and the last {accuracy.iloc[-1]:.0%}. Attention adds "
            f"{added['attention']:+.3f} to the separation in all, and the FFNs {added['ffn']:+.3f}. "
            f"{(neurons['p_value'] < 0.05).sum():,} of the top {len(neurons):,} neurons separate the senses "
            f"at p < 0.05, led by neuron {best['neuron']:.0f} of layer {best['layer']:.0f}. With the top "
            f"{k:,} patched, {own['vector'][k]:.0%} of unseen sentences take the other sense by the last "
            f"vector and {own['head'][k]:.0%} by the output head, against {random['vector'][k]:.0%} and "
            f"{random['head'][k]:.0%} with random neurons, and {before['vector']:.0%} and "
            f"{before['head']:.0%} unpatched."
        )
    study.run.figure("senses", draw(results))
    parts = (
        "contextual vectors tell the senses apart and the static one can't",
        "some neurons separate the senses beyond chance",
        "patching those neurons flips the sense of most unseen sentences, and patching random ones doesn't",
        "the FFNs add more of the separation than attention",
        "it takes an FFN to tell the senses apart in nine of ten sentences",
    )
    method = (
        "The word is apple, or 苹果 in Chinese, which means a fruit or a company. "
        f"Each language has {2 * len(unseen)} model-written sentences, half for each sense. One half gives "
        "each sense's mean and the sense neurons, and the other is unseen. A sentence takes the sense of "
        "the nearer mean. Separation is the mean cosine within a sense less that between senses, with each "
        "dimension standardised. The static embedding is BERT's own table, which like Word2Vec has one "
        "vector a token. A patch gives neurons at the word the other sense's mean activation; random "
        "neurons match the layer and the size. The sense is then read from the last vector, and from "
        "whether the head favours other fruits' tokens or other companies' there."
    )
    tests = dict(zip(parts, np.all(passed, axis=0), strict=True))
    return Claim(
        "FFNs tell a word's senses apart",
        tests,
        [method, *text],
        ["senses", "sense_neurons_zh", "sense_neurons_en"],
    )


@themed
def draw(results: dict[str, tuple[pd.DataFrame, pd.DataFrame]]) -> Figure:
    figure = plt.figure(figsize=(6.6, 6.6))
    for side, (name, (staged, flipped)) in zip(
        figure.subfigures(1, len(results)), results.items(), strict=True
    ):
        *panels, right = side.subplots(3)
        side.suptitle(name)
        x = staged["layer"] + staged["site"].map({"static": 0, "attention": -0.25, "ffn": 0.25})
        columns = {
            "accuracy": (100, "Unseen right (%)"),
            "separation": (1, "Separation (cosine)"),
        }
        for ax, (column, (scale, label)) in zip(panels, columns.items(), strict=True):
            ax.plot(x, scale * staged[column], color=GREY, linewidth=1)
            for site, style, colour, legend in (
                ("static", "D", "black", "Static embedding"),
                ("attention", "s", ORANGE, "After attention"),
                ("ffn", "o", BLUE, "After the FFN"),
            ):
                own = staged["site"] == site
                ax.plot(x[own], scale * staged[column][own], style, color=colour, markersize=4, label=legend)
            ax.set(xlabel="Layer", ylabel=label, xticks=range(staged["layer"].max() + 1))
        panels[0].legend(loc="lower right")
        for choice, colour in (("sense", RED), ("random", GREY)):
            own = flipped[flipped["neurons"] == choice]
            for reading, style in (("vector", "o-"), ("head", "^--")):
                label = f"{choice.capitalize()} neurons, by the {reading}"
                right.plot(own["k"], 100 * own[reading], style, color=colour, markersize=4, label=label)
        right.set(xscale="log", xlabel="Neurons patched", ylabel="Other sense taken (%)", ylim=(-3, 103))
        right.set_xticks(own["k"], own["k"])
        right.minorticks_off()
    figure.legend(*right.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
