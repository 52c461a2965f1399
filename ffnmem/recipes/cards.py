"""Cards: short summaries of what fires a neuron or where a head attends, and of its effect on a fact."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.batches import Batch
from ffnmem.engine.reading import ordinary_text, read_site
from ffnmem.engine.results import prompt_table
from ffnmem.engine.variants import SITES, Variant, change_units, entries
from ffnmem.facts.corpus import Corpus, read_corpus
from ffnmem.facts.fact import Fact, Facts, as_facts
from ffnmem.facts.load import load_facts
from ffnmem.localise.controls import script_of
from ffnmem.memories.corpus_scan import Search
from ffnmem.memories.labels import labels
from ffnmem.memories.triggers import find_triggers, tally_corpus, trigger_table
from ffnmem.memories.values import project_values
from ffnmem.model.disk_cache import DiskCache, as_tensor
from ffnmem.model.language_model import Model
from ffnmem.model.prompts import Prompt, first_prompt
from ffnmem.model.scope import hooking, isolated
from ffnmem.reports.pages import template
from ffnmem.splitting import splits
from ffnmem.units import Kind, Neurons, Pairs, Units, as_neurons, unit_columns
from ffnmem.validation import check_count

MOST_CARDS = 200
_MOVED_TOKENS, _LEAST_CHANGE = 3, 0.0005
# A value's projection is shown if its top tokens rank, on average, in this top share of the vocabulary when
# the tokens are ordered by the neuron's measured effect.
_PREDICTED = 0.05
# Triggers are shown if the best has this share of the neuron's activation on the fact, and this many times
# its mean activation in the corpus.
_STRONG, _SELECTIVE = 0.5, 10


@dataclass(frozen=True, repr=False, eq=False)
class Cards:
    """A card for each row of `neurons`. A notebook shows the cards, and `Run.html` puts them in a report.

    `triggers` and `values` are the whole tables of `find_triggers` and `project_values`. A card shows its
    triggers only if they are strong and selective (the column `triggers_hold` of `neurons`), and its value's
    tokens only if these agree with the neuron's measured effect (the column `projection_holds`).
    """

    neurons: pd.DataFrame
    triggers: pd.DataFrame
    values: pd.DataFrame

    def __repr__(self) -> str:
        return "\n".join(f"{card['name']}: {card['label']}" for card in self.cards())

    def _repr_html_(self) -> str:
        return template("cards.html").render(cards=self.cards())

    def cards(self) -> list[dict[str, Any]]:
        """Each card's content, for the templates."""
        key = [column for column in ("layer", "expert", "neuron") if column in self.neurons]
        triggers, values = dict(iter(self.triggers.groupby(key))), self.values.groupby([*key, "direction"])
        cards: list[Any] = self.neurons.to_dict("records")
        for card in cards:
            unit = tuple(card[column] for column in key)
            card["name"] = ", ".join(f"{column} {card[column]}" for column in key).capitalize()
            card["short"] = "·".join(map(str, unit))
            found = triggers[unit].to_dict("records") if card["triggers_hold"] else []
            # GELU nears 0 from below where a key matches worst, so only tokens that fire are shown.
            card["triggers"] = [trigger for trigger in found if card["sign"] * trigger["activation"] > 0]
            for direction in ("promoted", "suppressed"):
                card[direction] = values.get_group((*unit, direction)).to_dict("records")
            for trigger in card["triggers"]:
                trigger["parts"] = _parts(trigger, 1 / found[0]["activation"])
        return cards


@splits(whole=True)
@isolated
def neuron_cards(
    model: Model,
    neurons: Neurons,
    fact: Fact | None = None,
    *,
    corpus: Corpus | None = None,
    top_k: int = 5,
    bank: Facts | None = None,
) -> Cards:
    """Cards with each neuron's label, its effect on `fact`, its triggers in `corpus` and its value's tokens.

    The label says what the neuron fires for in a `bank` of facts, by default the bundled ones. With a
    `fact`, it must also fit that fact. A `role` column in `neurons`, "subject" or "answer", says where each
    neuron is read for its label. The effect is that of zeroing or doubling the neuron alone, at every
    position of the fact's first usable prompt.

    `corpus` defaults to the package's own text. In a gated FFN, a neuron that is negative on the fact is
    shown by its most negative triggers.
    """
    check_count("top_k", top_k)
    if fact is not None and not isinstance(fact, Fact):
        raise ValueError(f"fact must be one Fact, not a {type(fact).__name__}.")
    units = as_neurons(model, neurons)
    pairs = units.pairs if fact is None else units.of(fact)
    if not 0 < len(pairs) <= MOST_CARDS:
        raise ValueError(f"Cards are for 1 to {MOST_CARDS} neurons, not {len(pairs):,}.")
    table = pd.DataFrame(unit_columns(model, "neuron", pairs))
    values = project_values(model, table, direction="both", facts=fact)
    facts = (
        as_facts(bank)
        if bank is not None
        else load_facts("bundled", language=script_of(fact) if fact else None)
    )
    prompt = first_prompt(model, fact) if fact else None
    table = table.join(labels(model, pairs, facts, _roles(neurons, table), prompt))
    table = table.assign(sign=1.0, projection_holds=True)
    texts, peak = None, np.zeros(len(pairs))
    if prompt is not None:
        effects, changes = _effects(model, prompt, "neuron", pairs)
        own = read_site(Batch(model, [prompt]), "all")[0][pairs[:, 0], :, pairs[:, 1]].cpu()
        activation = own[:, list(prompt.answer)].mean(1)
        named = own[:, sorted({*prompt.subject, *prompt.answer})]
        peak, texts = (
            named.gather(1, named.abs().argmax(1, keepdim=True))[:, 0].numpy(),
            ordinary_text(prompt),
        )
        table = table.join(effects).assign(activation=activation.double().numpy())
        table["sign"] = np.where((peak < 0) & model.network.gated, -1.0, 1.0)
        table["projection_holds"] = _predicts(values, -changes * activation.sign()[:, None])
    search = Search(pairs, table["sign"].to_numpy(), top_k, threshold=0.0, shading=True)
    triggers = (
        trigger_table(model, search, tally_corpus(model, search, texts))
        if corpus is None
        else _looked_up(model, search, corpus)
    )
    best = triggers[triggers["rank"] == 1]
    strength = search.signs * best["activation"].to_numpy()
    table["triggers_hold"] = (strength > _STRONG * np.abs(peak)) & (
        strength > _SELECTIVE * best["mean"].abs().to_numpy()
    )
    return Cards(table, triggers, values)


@splits(whole=True)
@isolated
def head_cards(model: Model, heads: Neurons, fact: Fact) -> pd.DataFrame:
    """Where each head attends from the answer, and what zeroing it alone there does, in the fact's prompt.

    `attends` is the token with most weight, apart from special tokens and a causal model's first, and
    `attention` is that weight. `on_subject` is the weight on all the subject's tokens. `falls` and `rises`
    are the tokens whose probability changes most, so `falls` is what the head writes.
    """
    pairs, prompt = Units.parse(heads).checked(model, "head").of(fact), first_prompt(model, fact)
    patterns: dict[int, Tensor] = {}
    blocks = {
        n: model.network.blocks[n]
        for n in pairs[:, 0].tolist()
        if "attn" in model.network.blocks[n].submodules
    }
    with hooking((block.attn.hook_pattern, partial(patterns.__setitem__, n)) for n, block in blocks.items()):
        model.network.whole(torch.tensor([prompt.ids], device=model.device))
    rows, text = [], [p for p in prompt.body if p > 0 or p in prompt.subject]
    for layer, head in pairs.tolist():
        if layer not in patterns:  # linear attention has no weights to show
            rows.append(("", np.nan, np.nan))
            continue
        weights = patterns[layer][0, head, list(prompt.answer)].float().mean(0)
        most = max(text, key=lambda position: weights[position])
        rows.append((prompt.tokens[most], float(weights[most]), float(weights[list(prompt.subject)].sum())))
    attention = pd.DataFrame(rows, columns=["attends", "attention", "on_subject"])
    return pd.DataFrame(unit_columns(model, "head", pairs)).join(
        [attention, _effects(model, prompt, "head", pairs)[0]]
    )


def _roles(neurons: Neurons, table: pd.DataFrame) -> list[str]:
    if not (isinstance(neurons, pd.DataFrame) and {"role", *table} <= set(neurons)):
        return [""] * len(table)
    return table.merge(neurons.drop_duplicates(list(table)), how="left")["role"].tolist()


def _effects(
    model: Model, prompt: Prompt, kind: Kind, pairs: Pairs
) -> tuple[pd.DataFrame, Float[Tensor, "unit vocabulary"]]:
    """Each unit zeroed and doubled, and how zeroing moves the next token's log-probabilities."""
    batch, at = Batch(model, [prompt]), prompt.answer if kind == "head" else prompt.positions("all")
    batch.keep_trunk()
    changes = [
        change_units(entries(model, kind, unit[None]), at, scale=s, site=SITES[kind])
        for unit in pairs
        for s in (0.0, 2.0)
    ]
    before, *after = batch.run(
        (Variant(prompt, own) for own in [[], *changes]), ranks=True, distribution=True
    )
    moments = {"before": [before] * len(pairs), "zeroed": after[::2], "doubled": after[1::2]}
    numbers = {
        f"{name}_{when}": [getattr(outcome, name) for outcome in outcomes]
        for name in ("prob", "rank")
        for when, outcomes in moments.items()
    }
    log_probs = torch.stack([o.log_probs[0] for o in (before, *after[::2]) if o.log_probs is not None]).cpu()
    moves = log_probs[1:].exp() - log_probs[0].exp()
    tokens = {
        "falls": [_moved(model, own, -1) for own in moves],
        "rises": [_moved(model, own, 1) for own in moves],
    }
    table = prompt_table([prompt], len(pairs), answer=prompt.fact.answer, **numbers, **tokens)
    return table, log_probs[1:] - log_probs[0]


def _moved(model: Model, changes: Float[Tensor, " vocabulary"], sign: int) -> str:
    best = zip(*(own.tolist() for own in (sign * changes).topk(_MOVED_TOKENS)), strict=True)
    return ", ".join(
        f"{model.vocabulary.text([n]).strip()!r} {sign * size:+.3f}"
        for size, n in best
        if size >= _LEAST_CHANGE
    )


def _predicts(values: pd.DataFrame, raised: Float[Tensor, "neuron vocabulary"]) -> np.ndarray:
    """Whether each neuron's promoted tokens really are among those that it raises most."""
    ids = torch.tensor(values.loc[values["direction"] == "promoted", "token_id"].to_numpy()).view(
        len(raised), -1
    )
    ahead = torch.stack(
        [(row >= row[own, None]).float().mean() for row, own in zip(raised, ids, strict=True)]
    )
    return (ahead <= _PREDICTED).numpy()


def _looked_up(model: Model, search: Search, corpus: Corpus) -> pd.DataFrame:
    """Triggers from a cached scan of all neurons. Only their own texts are read again, for shading."""
    if isinstance(corpus, Iterator):  # It can be read only once, so it can't be hashed for the cache.
        return trigger_table(model, search, tally_corpus(model, search, corpus))
    cache, digest, scans = DiskCache(model), xxhash.xxh3_128(), []
    for text in read_corpus(corpus):
        digest.update(text.encode(errors="surrogatepass") + b"\0")
    wanted = pd.DataFrame(unit_columns(model, "neuron", search.pairs))
    for sign in np.unique(search.signs).tolist():
        inputs = [digest.hexdigest(), search.top_k, sign]
        if (kept := cache.recall("triggers", inputs)) is None:
            scan = find_triggers(model, None, corpus, top_k=search.top_k, lowest=sign < 0)
            kept = cache.keep(
                "triggers", inputs, as_tensor(scan.drop(columns=["token", "context"]).to_parquet())
            )
        scans.append(wanted[search.signs == sign].merge(pd.read_parquet(io.BytesIO(kept.numpy().tobytes()))))
    whole = pd.concat(scans)
    holding = set(whole["text"])
    shaded = trigger_table(
        model,
        search,
        tally_corpus(model, search, [t for n, t in enumerate(read_corpus(corpus)) if n in holding]),
    )
    overall = shaded[list(wanted)].merge(whole.drop_duplicates(list(wanted)), how="left")[
        ["firing_rate", "mean", "dead"]
    ]
    return shaded.assign(text=np.array(sorted(holding))[shaded["text"]], **overall)


def _parts(trigger: dict[str, Any], scale: float) -> list[dict[str, Any]]:
    """A context's pieces, each with a shade from 0 to 1, and whether it holds the trigger."""
    ends = np.cumsum([len(piece) for piece in trigger["pieces"]])
    return [
        {
            "text": piece,
            "activation": activation,
            "shade": min(max(activation * scale, 0), 1),
            "trigger": end - len(piece) < trigger["end"] and end > trigger["start"],
        }
        for piece, activation, end in zip(trigger["pieces"], trigger["activations"], ends, strict=True)
    ]
