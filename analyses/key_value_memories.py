"""Is an FFN a key-value memory? Geva et al.'s (2021) two measures, in English and in Chinese."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from _common import Study, launch
from matplotlib.figure import Figure
from scipy.stats import binomtest

import ffnmem
from ffnmem import Model, Section, interval
from ffnmem.plot import BLUE, GREY, RED, themed

# Each model's corpus, its language, and how many of its texts are scanned and then sampled for predictions.
SETTINGS = {
    "openai-community/gpt2": ("wikitext2/wiki.test.raw", "en", 700, 70),
    "google-bert/bert-base-chinese": ("cmrc2018/cmrc2018_dev.json", "zh", 130, 16),
}
CHECKED_NEURONS = 10
CHECK_FACTS = 4
LENGTH = 128


def token_ids(model: Model, text: str) -> list[int]:
    return [part.ids[at] for part in ffnmem.tokenize(model, text, length=LENGTH) for at in part.body]


def next_tokens(model: Model, corpus: list[str], triggers: pd.DataFrame) -> np.ndarray:
    """The token that follows each trigger, or −1 at the end of a text."""
    ids = [[*token_ids(model, text), -1] for text in corpus]
    return np.array(
        [ids[text][at + 1] for text, at in zip(triggers["text"], triggers["position"], strict=True)]
    )


@ffnmem.splits()
def masked_triggers(model: Model, corpus: list[str]) -> pd.DataFrame:
    """The token under the mask at which each neuron fires most."""
    best = np.full((model.n_layers, model.n_neurons), -np.inf)
    hidden = np.full(best.shape, -1)

    def keep(passage: Any, activations: torch.Tensor) -> None:
        value, where = (part.numpy() for part in activations.max(1))
        better = value > best
        best[better], hidden[better] = value[better], np.take(passage.targets, where[better])

    passages = [p for p in ffnmem.tokenize(model, corpus, length=LENGTH, predict=True) if p.answer]
    ffnmem.hidden_states(model, passages, at="answer", each=keep)
    return pd.DataFrame(
        {"unit": np.arange(best.size), "activation": best.ravel(), "token_id": hidden.ravel()}
    )


@ffnmem.splits(whole=True)
def predictions(model: Model, corpus: list[str], tops: np.ndarray) -> pd.DataFrame:
    """For each layer and sampled position: is the FFN's top token that of one of its firing neurons?"""
    passages = [p for p in ffnmem.tokenize(model, corpus, length=LENGTH, predict=True) if len(p.answer) > 1]
    sampled, tables = slice(None) if model.masked else slice(1, None, 5), []
    neurons, outputs = (
        torch.cat(
            ffnmem.hidden_states(model, passages, site, at="answer", each=lambda _, x: x[:, sampled].clone()),
            1,
        )
        for site in ("neurons", "ffn")
    )
    for layer, activations in enumerate(neurons):
        top = ffnmem.unembed(model, outputs[layer], written_by=layer, corpus=corpus).argmax(1).numpy()
        agrees, fires = tops[layer] == top[:, None], (activations > 0).numpy()
        strongest = (activations * model.values(layer).norm(dim=1).cpu()).argmax(1).numpy()
        columns = {
            "none": ~(agrees & fires).any(1),
            "none_by_chance": ~(agrees & np.roll(fires, len(fires) // 2, axis=0)).any(1),
            "strongest": tops[layer, strongest] == top,
            "firing": fires.sum(1),
        }
        tables.append(pd.DataFrame({"layer": layer, **columns}))
    return pd.concat(tables, ignore_index=True)


@ffnmem.splits(whole=True)
def readings_checked(model: Model, facts: list[ffnmem.Fact], corpus: list[str]) -> pd.DataFrame:
    """For random neurons, the measured rise of the ten tokens that each reading promotes."""
    neurons = np.random.default_rng(0).permutation(model.n_neurons)[:CHECKED_NEURONS]
    pairs = np.array([(layer, neuron) for layer in range(model.n_layers) for neuron in neurons])
    ours = ffnmem.project_values(model, pairs, corpus=corpus)["token_id"].to_numpy().reshape(len(pairs), -1)
    values = torch.cat([model.values(layer)[neurons] for layer in range(model.n_layers)])
    unembedding = model.bridge.original_model.get_output_embeddings().weight.detach()
    bare = (values @ unembedding.T).topk(10).indices.cpu().numpy()
    prompts = [ffnmem.tokenize(model, fact)[0] for fact in facts]

    def log_probs(change: Any) -> torch.Tensor:
        with ffnmem.applied(model, change):
            states = ffnmem.hidden_states(model, prompts, "residual", at="answer")
        return torch.stack([ffnmem.unembed(model, x[-1]).log_softmax(1).mean(0) for x in states])

    before, rows = log_probs([]), []
    for (layer, neuron), tokens in zip(pairs, np.hstack([ours, bare]), strict=True):
        raised = ffnmem.Steer(np.arange(model.n_neurons) == neuron, layer=layer, site="neurons", at="answer")
        rows.append((log_probs(raised) - before)[:, tokens].double().mean(0).numpy())
    ours, bare = np.hsplit(np.array(rows), 2)
    means = {"rise": ours.mean(1), "rise_bare": bare.mean(1), "share_rising": (ours > 0).mean(1)}
    return pd.DataFrame({"layer": pairs[:, 0], **means})


def with_interval(hits: np.ndarray, name: str) -> dict[str, float]:
    low, high = binomtest(int(hits.sum()), len(hits)).proportion_ci()
    return {name: hits.mean(), f"{name}_low": low, f"{name}_high": high}


def rises(checked: pd.DataFrame) -> dict[str, float]:
    """One layer's means, with bootstrap intervals over its neurons."""
    bounded = {
        name + end: value
        for name in ("rise", "rise_bare")
        for end, value in zip(("", "_low", "_high"), interval(checked[name]), strict=True)
    }
    return bounded | {"share_rising": checked["share_rising"].mean()}


def measure(study: Study, name: str) -> tuple[pd.DataFrame, str]:
    """One row a layer, and a sentence on the sample."""
    source, language, scanned, sampled = SETTINGS[name]
    model, short = study.model(name), name.partition("/")[2]
    corpus, table = study.corpus(source, language=language, limit=scanned), study.run.table
    sample = corpus[:sampled]
    if model.masked:
        found = table(f"{short} triggers", masked_triggers, model, corpus)
        targets = found.loc[found.groupby("unit")["activation"].idxmax(), "token_id"].to_numpy()
    else:
        found = table(f"{short} triggers", ffnmem.find_triggers, model, None, corpus, top_k=1)
        targets = next_tokens(model, corpus, found)
    values = table(f"{short} values", ffnmem.project_values, model, None, top_k=1, corpus=sample)
    tops = values["token_id"].to_numpy().reshape(model.n_layers, -1)
    predicted = table(f"{short} predictions", predictions, model, sample, tops)
    facts = study.facts(language=language, limit=CHECK_FACTS)
    checked = table(f"{short} readings", readings_checked, model, facts, sample)

    rows = []
    for layer, (top, target) in enumerate(zip(tops, targets.reshape(tops.shape), strict=True)):
        own = predicted[predicted["layer"] == layer]
        shares = [pd.Series(tokens).value_counts(normalize=True) for tokens in (top, target)]
        chance = (shares[0] * shares[1]).sum()
        p_value = binomtest(int((top == target).sum()), len(top), chance, alternative="greater").pvalue
        rows.append(
            {"model": short, "layer": layer}
            | with_interval(top == target, "agreement")
            | {"chance": chance, "p_value": p_value}
            | with_interval(own["none"].to_numpy(), "none")
            | own[["none_by_chance", "strongest", "firing"]].mean().to_dict()
            | rises(checked[checked["layer"] == layer])
        )
    tokens = sum(len(token_ids(model, text)) for text in corpus)
    origin = source.partition("/")[0]
    about = f"{short}: {tokens:,} tokens of {origin}, and predictions at {len(own):,} positions."
    return pd.DataFrame(rows), about


@themed
def by_layer(
    table: pd.DataFrame, curves: dict[str, str], title: str, label: str, scale: float = 100
) -> Figure:
    """A panel for each model. The first curve is the measure and the second its baseline."""
    figure, panels = plt.subplots(1, table["model"].nunique(), figsize=(8.4, 3.4), sharey=True)
    for ax, (model, rows) in zip(panels, table.groupby("model", sort=False), strict=True):
        for (column, name), colour, marker in zip(curves.items(), (BLUE, GREY, RED), "os^", strict=False):
            ax.plot(
                rows["layer"], scale * rows[column], marker=marker, markersize=4, color=colour, label=name
            )
            if f"{column}_low" in rows:
                low, high = (scale * rows[f"{column}_{end}"] for end in ("low", "high"))
                ax.fill_between(rows["layer"], low, high, color=colour, alpha=0.2, linewidth=0)
        ax.set(title=model, xlabel="Layer", xticks=rows["layer"])
        ax.grid(axis="y")
    panels[0].set_ylabel(label)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(curves))
    figure.suptitle(title)
    return figure


def finding(rows: pd.DataFrame) -> str:
    peak, above = rows.loc[rows["agreement"].idxmax()], (rows["p_value"] < 0.05 / len(rows)).sum()
    lower, upper = (part.mean() for part in np.array_split(rows["agreement"].to_numpy(), 2))
    return (
        f"{peak['model']}: key and value agree beyond chance in {above} of {len(rows)} layers. Agreement is "
        f"{lower:.2%} in the lower half of the layers and {upper:.2%} in the upper, and peaks at "
        f"{peak['agreement']:.1%} in layer {peak['layer']} (chance: {peak['chance']:.2%}). A layer's "
        f"prediction is none of its firing neurons' at {rows['none'].min():.0%} to {rows['none'].max():.0%} "
        f"of positions, depending on the layer (by chance: {rows['none_by_chance'].min():.0%} to "
        f"{rows['none_by_chance'].max():.0%}), and that of its strongest neuron at "
        f"{rows['strongest'].mean():.0%} on average."
    )


def main(study: Study) -> None:
    tables, samples = zip(*(measure(study, name) for name in SETTINGS), strict=True)
    table, run = pd.concat(tables, ignore_index=True), study.run
    run.save("layers", table[[name for name in table if not name.endswith(("_low", "_high"))]], summary=True)
    curves = {"agreement": "Agreement (95% interval)", "chance": "Values shuffled within the layer"}
    title = "How often is a value's top token the one to be predicted at its key's top trigger?"
    run.figure("agreement", by_layer(table, curves, title, "Neurons (%)"))
    curves = {
        "none": "No firing neuron's (95% interval)",
        "none_by_chance": "The same, with another position's neurons",
        "strongest": "The strongest neuron's",
    }
    run.figure(
        "composition", by_layer(table, curves, "Whose top token does the FFN predict?", "Positions (%)")
    )
    curves = {"rise": "project_values (95% interval)", "rise_bare": "Bare product with the unembedding"}
    title = "Rise of a value's ten promoted tokens when its neuron is raised by 1"
    run.figure("readings", by_layer(table, curves, title, "Rise in log-probability (nats)", scale=1))

    checks = [
        f"{model}: {rows['share_rising'].mean():.0%} of the promoted tokens rise "
        f"({rows['share_rising'].iloc[0]:.0%} in the first layer, {rows['share_rising'].iloc[-1]:.0%} in "
        f"the last), by {rows['rise'].mean():.3f} nats on average, against {rows['rise_bare'].mean():.3f} "
        "for those of the bare product."
        for model, rows in table.groupby("model", sort=False)
    ]
    agreement = (
        "A neuron agrees when the top token of its value is the token to be predicted at its strongest "
        "trigger: the next token for gpt2, and for BERT the token under the mask, with every seventh token "
        "masked. Chance is the exact mean over all shuffles of a layer's values, and a layer is beyond it "
        "if a binomial test gives p < 0.05 after Bonferroni's correction. Geva et al. (2021) report near 0 "
        "in the lower layers and 3.5% at the top of a 16-layer model, with a corpus of 100 million tokens. "
        "Ours is far smaller, so many keys never meet what fires them most."
    )
    composition = (
        "The FFN's whole output is read as a value is, and its top token compared with the top tokens of "
        "the neurons whose activation is above zero. The strongest neuron is the one with the largest "
        "activation × norm of its value. Geva et al. report that no neuron matches in at least 68% of "
        "examples. Intervals treat positions as independent."
    )
    readings = (
        f"{CHECKED_NEURONS} random neurons of each layer were raised at the answers of {CHECK_FACTS} "
        "bundled facts, which took no part in the reading. By chance half of the tokens would rise."
    )
    credit = "WikiText-2 is by Merity et al. (2016), and CMRC 2018 by Cui et al. (2019)."
    sections = [
        Section("Key–value agreement", agreement, "agreement"),
        Section("A layer's prediction and its neurons'", composition, "composition"),
        Section("Can the values be read?", [readings, *checks], "readings"),
        Section("Data", [*samples, credit], "layers"),
    ]
    run.report("FFN layers as key–value memories", [finding(rows) for rows in tables], sections)


if __name__ == "__main__":
    launch(main)
