"""The intermediate values of one FFN for one word, from its input to the residual stream."""

import numpy as np
import pandas as pd

from ffnmem.engine.batches import run
from ffnmem.engine.variants import Read, Variant
from ffnmem.memories.words import find_word
from ffnmem.model.language_model import Model
from ffnmem.model.network import Site
from ffnmem.model.scope import isolated
from ffnmem.splitting import splits
from ffnmem.validation import indices


@splits(whole=True)
@isolated
def walk_ffn(model: Model, text: str, word: str | None = None, *, layer: int | None = None) -> pd.DataFrame:
    """Every number that a layer's FFN, by default the middle one, reads and writes for a word's tokens.

    The word is `word`, or the one that `text` marks `[[like this]]`. The column `word` holds the text that
    its tokens cover, because the bytes of one character each have it as `token`. The stages, in order:

    - "stream": the residual stream, attention's output included.
    - "input": what the FFN reads, which in most models is the stream after a norm.
    - "expansion", and in a gated FFN "gate": the input's product with each neuron's key, plus its bias.
    - "activation": after the nonlinearity, and after the product with the gate.
    - "contraction": the activations times the values, plus the bias.
    - "normalised", in Gemma, OLMo 2 and GLM-4: the contraction after their norm.
    - "scaled", in Granite and MiniCPM: the stage before, times their residual multiplier.
    - "sum": the stream plus the stage before.
    - "output", where the block goes on to change the sum: BERT's norm, or Gemma 4's per-layer input.
    """
    model.require("dense", "walk_ffn")
    model.require("parts", "walk_ffn")
    (layer,) = indices("layer", [model.n_layers // 2 if layer is None else layer], model.n_layers)
    excerpt, positions = find_word(model, text, word)
    network = model.network
    sites: list[Site] = ["input", "attention", "ffn_input", "up", "neurons", "ffn", "residual"]
    sites += ["gate"] if network.gated else []
    sites += [] if network.parallel else ["middle"]
    (outcome,) = run(model, [Variant(excerpt, reads=[Read(site, layer, positions) for site in sites])])
    seen = {site: values.cpu().numpy() for site, values in zip(sites, outcome.values, strict=True)}

    stream = seen["input"] + seen["attention"] if network.parallel else seen["middle"]
    stages = {"stream": stream, "input": seen["ffn_input"], "expansion": seen["up"]}
    if network.gated:
        stages["gate"] = seen["gate"]
    stages |= {"activation": seen["neurons"], "contraction": seen["ffn"]}
    wiring, added = network.wiring[layer], outcome.values[sites.index("ffn")]
    if wiring.norm is not None and not wiring.post_norm:
        with network.running():
            added = wiring.norm(added.to(model.arithmetic))
        stages["normalised"] = added.cpu().numpy()
    added = wiring.scale * added.cpu().numpy()
    if wiring.scale != 1:
        stages["scaled"] = added
    stages["sum"] = stream + added
    if wiring.post_norm or wiring.more:
        stages["output"] = seen["residual"]
    spans = dict(zip(excerpt.body, excerpt.spans, strict=True))
    covered = excerpt.sentence[spans[positions[0]][0] : spans[positions[-1]][1]].strip()
    parts = [
        pd.DataFrame(
            {
                "layer": layer,
                "position": position,
                "token": excerpt.tokens[position],
                "stage": stage,
                "unit": np.arange(values.shape[1]),
                "value": values[row].astype(float),
                "word": covered,
            }
        )
        for row, position in enumerate(positions)
        for stage, values in stages.items()
    ]
    return pd.concat(parts, ignore_index=True)
