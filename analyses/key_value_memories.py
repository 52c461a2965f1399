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
# A layer counts only if this many of its neurons agree. With two or three, a p-value hangs on single cases.
FEWEST_AGREEING = 10
EXAMPLE_LAYERS = 3
CORPORA = {"en": "WikiText-2 (Merity et al. 2016)", "zh": "CMRC 2018 (Cui et al. 2019)"}

QUESTION = (
    "Geva et al. (2021) read an FFN neuron as a memory. Its key detects a pattern in the text, and its value "
    "promotes the token that this pattern calls for. If so, the token that a value promotes most should be "
    "the right prediction where its neuron fires most. How often do key and value agree like this?"
)
EXAMPLES = (
    f"Each table shows two neurons from each of the top {EXAMPLE_LAYERS} layers. One is the agreeing neuron "
    "that fires most strongly. The other is drawn at random from those that don't agree, and so is the "
    "typical case. Only a few tokens of each trigger are shown, and the model saw the whole passage. "
    "For BERT, the token to predict is shown in its place, although it was masked."
)
COMPOSITION = (
    "We read the FFN's whole output as we read a value, and compare its top token with those of the neurons "
    "that fire, which are those with an activation above zero. The strongest neuron has the largest product "
    "of activation and value norm. Geva et al. found no matching neuron in at least 68% of their examples."
)
READINGS = (
    f"We raised the activation of {CHECKED_NEURONS} random neurons of each layer by 1, one at a time, at the "
    f"answers of {CHECK_FACTS} bundled facts. If the reading of a value is right, its ten promoted tokens "
    "become likelier. By chance half of them would. ffnmem reads a value through the model's final norm and "
    "head, as docs/memories.md describes."
)
METHOD = (
    "A neuron's trigger is the place in the corpus where it fires most. The token to predict there is the "
    "next token for gpt2. For BERT every seventh token is masked, and it is the token under the mask. Chance "
    "is the mean agreement over all shuffles of a layer's values. A layer is clearly above chance if at "
    f"least {FEWEST_AGREEING} of its neurons agree, and a binomial test gives p < 0.05 after Bonferroni's "
    "correction."
)
LIMITS = (
    "Geva et al. report almost no agreement in the lower layers and 3.5% at the top of a 16-layer model, "
    "with a corpus of 100 million tokens. Our corpora are far smaller, so many keys never meet the pattern "
    "that fires them most. The test is strict, since only the single top token counts. It also reads a value "
    "as if it went straight to the output, so it misses values that only later layers read. The intervals "
    "treat neurons and positions as independent."
)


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
    """The mask at which each neuron fires most: the token under it, and the few tokens around it."""
    best = np.full((model.n_layers, model.n_neurons), -np.inf)
    hidden, trigger = np.full(best.shape, -1), np.full(best.shape, "", dtype=object)

    def keep(passage: Any, activations: torch.Tensor) -> None:
        value, where = (part.numpy() for part in activations.max(1))
        better = value > best
        best[better], hidden[better] = value[better], np.take(passage.targets, where[better])
        around = ["".join(passage.tokens[max(at - 3, 1) : at + 3]) for at in passage.answer]
        trigger[better] = np.take(around, where[better])

    passages = [p for p in ffnmem.tokenize(model, corpus, length=LENGTH, predict=True) if p.answer]
    ffnmem.hidden_states(model, passages, at="answer", each=keep)
    columns = {"activation": best, "token_id": hidden, "trigger": trigger}
    return pd.DataFrame({"unit": np.arange(best.size), **{name: x.ravel() for name, x in columns.items()}})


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


def triggers_of(study: Study, name: str, model: Model, corpus: list[str]) -> pd.DataFrame:
    """Each neuron's strongest `trigger` in a few words, and the `token_id` that is to be predicted there."""
    if model.masked:
        found = study.run.table(f"{name} triggers", masked_triggers, model, corpus)
        found = found.loc[found.groupby("unit")["activation"].idxmax()]
    else:
        found = study.run.table(f"{name} triggers", ffnmem.find_triggers, model, None, corpus, top_k=1)
        words = [" ".join(row.context[: row.end].split()[-3:]) for row in found.itertuples()]
        found = found.assign(token_id=next_tokens(model, corpus, found), trigger=words)
    layer, neuron = np.divmod(np.arange(len(found)), model.n_neurons)
    return (
        found[["activation", "trigger", "token_id"]].assign(layer=layer, neuron=neuron).reset_index(drop=True)
    )


def examples_of(model: Model, neurons: pd.DataFrame, corpus: list[str]) -> pd.DataFrame:
    """From each of the top layers: the agreeing neuron that fires most, and a random one of the others."""
    top = neurons[(neurons["layer"] >= model.n_layers - EXAMPLE_LAYERS) & (neurons["token_id"] >= 0)]
    agreeing = top[top["agrees"]].sort_values("activation").groupby("layer").tail(1).sort_values("layer")
    rows = pd.concat([agreeing, top[~top["agrees"]].groupby("layer").sample(random_state=0)])
    values = ffnmem.project_values(model, rows[["layer", "neuron"]], top_k=4, corpus=corpus)
    promoted = values.groupby(["layer", "neuron"])["token"].agg(lambda tokens: " ".join("“" + tokens + "”"))
    columns = {
        "agrees": np.where(rows["agrees"], "yes", "no"),
        "strongest trigger": rows["trigger"],
        "token to predict": [model.bridge.tokenizer.decode([token]).strip() for token in rows["token_id"]],
    }
    shown = rows[["layer", "neuron"]].assign(**columns)
    return shown.join(promoted.rename("the value promotes"), on=["layer", "neuron"])


def measure(study: Study, name: str) -> tuple[pd.DataFrame, pd.DataFrame, str]:
    """One row a layer, some example neurons, and a sentence on the sample."""
    source, language, scanned, sampled = SETTINGS[name]
    model, short = study.model(name), name.partition("/")[2]
    corpus, table = study.corpus(source, language=language, limit=scanned), study.run.table
    sample = corpus[:sampled]
    values = table(f"{short} values", ffnmem.project_values, model, None, top_k=1, corpus=sample)
    neurons = triggers_of(study, short, model, corpus).assign(top=values["token_id"])
    neurons["agrees"] = neurons["top"] == neurons["token_id"]
    tops = values["token_id"].to_numpy().reshape(model.n_layers, -1)
    predicted = table(f"{short} predictions", predictions, model, sample, tops)
    facts = study.facts(language=language, limit=CHECK_FACTS)
    checked = table(f"{short} readings", readings_checked, model, facts, sample)

    rows = []
    for layer, own in neurons.groupby("layer"):
        outputs = predicted[predicted["layer"] == layer]
        shares = [own[column].value_counts(normalize=True) for column in ("top", "token_id")]
        chance, agreeing = (shares[0] * shares[1]).sum(), int(own["agrees"].sum())
        rows.append(
            {"model": short, "layer": layer, "neurons": len(own), "agreeing": agreeing}
            | with_interval(own["agrees"].to_numpy(), "agreement")
            | {"chance": chance, "p_value": binomtest(agreeing, len(own), chance, "greater").pvalue}
            | with_interval(outputs["none"].to_numpy(), "none")
            | outputs[["none_by_chance", "strongest", "firing"]].mean().to_dict()
            | rises(checked[checked["layer"] == layer])
        )
    tokens = sum(len(token_ids(model, text)) for text in corpus)
    about = (
        f"{short} read {tokens:,} tokens of {CORPORA[language]}, and its FFNs' outputs were compared with "
        f"their neurons at {len(outputs):,} positions."
    )
    return pd.DataFrame(rows), examples_of(model, neurons, sample), about


@themed
def by_layer(
    table: pd.DataFrame, curves: dict[str, str], title: str, label: str, scale: float = 100
) -> Figure:
    """A panel for each model. The first curve is the measure and the second its baseline."""
    figure, panels = plt.subplots(1, table["model"].nunique(), figsize=(6.6, 3.2), sharey=True)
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
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(title)
    return figure


def draw(run: ffnmem.Run, table: pd.DataFrame) -> None:
    curves = {"agreement": "Measured (95% interval)", "chance": "Chance: values shuffled within the layer"}
    title = "Neurons whose value promotes the token that their trigger calls for"
    run.figure("agreement", by_layer(table, curves, title, "Share of the layer's neurons (%)"))
    curves = {
        "none": "Matches no firing neuron (95% interval)",
        "none_by_chance": "The same, with another position's neurons",
        "strongest": "Matches the strongest neuron",
    }
    title = "Is the FFN's top token also the top token of one of its neurons?"
    run.figure("composition", by_layer(table, curves, title, "Share of positions (%)"))
    curves = {"rise": "As ffnmem reads it (95% interval)", "rise_bare": "Value × unembedding matrix"}
    title = "Rise of a value's ten promoted tokens when its neuron is raised by 1"
    run.figure("readings", by_layer(table, curves, title, "Rise in log-probability (nats)", scale=1))


def above_chance(rows: pd.DataFrame) -> pd.DataFrame:
    layers = rows["layer"].nunique()
    return rows[(rows["p_value"] < 0.05 / layers) & (rows["agreeing"] >= FEWEST_AGREEING)]


def agreement(rows: pd.DataFrame) -> str:
    peak, lower = rows.loc[rows["agreement"].idxmax()], rows[: len(rows) // 2]
    clear = above_chance(rows)
    layers = f"layers {', '.join(map(str, clear['layer']))}" if len(clear) else "no layer"
    return (
        f"In {peak['model']}, agreement peaks in layer {peak['layer']}, with {peak['agreeing']} of "
        f"{peak['neurons']:,} neurons ({peak['agreement']:.1%}, where chance gives {peak['chance']:.2%}). It "
        f"is clearly above chance in {layers}. In the lower {len(lower)} layers together, "
        f"{lower['agreeing'].sum()} of {lower['neurons'].sum():,} neurons agree."
    )


def composition(rows: pd.DataFrame) -> str:
    return (
        f"In {rows['model'].iloc[0]}, the FFN's top token is that of no firing neuron at "
        f"{rows['none'].min():.0%} to {rows['none'].max():.0%} of positions, depending on the layer. With "
        f"another position's neurons it would be {rows['none_by_chance'].min():.0%} to "
        f"{rows['none_by_chance'].max():.0%}. It is the top token of the strongest neuron at "
        f"{rows['strongest'].mean():.0%} of positions."
    )


def readings(rows: pd.DataFrame) -> str:
    rising = rows["share_rising"]
    return (
        f"In {rows['model'].iloc[0]}, {rising.mean():.0%} of the promoted tokens become likelier: "
        f"{rising.iloc[0]:.0%} in the first layer and {rising.iloc[-1]:.0%} in the last. They rise by "
        f"{rows['rise'].mean():.3f} nats on average. Tokens read by simply multiplying the value with the "
        f"unembedding matrix rise by {rows['rise_bare'].mean():.3f}."
    )


def main(study: Study) -> None:
    tables, examples, samples = zip(*(measure(study, name) for name in SETTINGS), strict=True)
    table, run = pd.concat(tables, ignore_index=True), study.run
    names = list(table["model"].unique())
    counts = table.assign(**{"by chance": table["chance"] * table["neurons"]})
    counts = counts.pivot_table(["agreeing", "by chance"], "layer", "model", sort=False).round(2)
    counts.columns = [f"{model}, {measure}" for measure, model in counts.columns]
    run.save("agreeing", counts.reset_index(), summary=True)
    for name, rows in zip(names, examples, strict=True):
        run.save(f"{name} examples", rows.reset_index(drop=True), summary=True)
    draw(run, table)
    best, clear = table["agreement"].max(), above_chance(table)["layer"]
    where = f"only from layer {clear.min()} up, of {table['layer'].nunique()}" if len(clear) else "nowhere"
    answer = (
        f"{'Rarely' if best < 0.1 else 'Often'}. In {' and '.join(names)}, at most {best:.1%} of a layer's "
        f"neurons agree. Agreement is clearly above chance {where}."
    )
    sections = [
        Section("Agreement by layer", list(map(agreement, tables)), "agreement"),
        Section("Example neurons", EXAMPLES, [f"{name} examples" for name in names]),
        Section(
            "Does one neuron decide an FFN's output?", [COMPOSITION, *map(composition, tables)], "composition"
        ),
        Section("Do the values promote what they seem to?", [READINGS, *map(readings, tables)], "readings"),
        Section("Method", [METHOD, " ".join(samples), "The table counts the agreeing neurons."], "agreeing"),
        Section("Limits", LIMITS),
    ]
    run.report("Is each FFN neuron a readable key-value memory?", [QUESTION, answer], sections)


if __name__ == "__main__":
    launch(main)
