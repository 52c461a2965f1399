"""The parts from which to build a method: a model's inputs, its hidden states, and its head."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.engine.batches import batches
from ffnmem.engine.reading import read_site
from ffnmem.engine.unembedding import Readout, masked_text
from ffnmem.facts.corpus import Corpus
from ffnmem.facts.fact import Fact
from ffnmem.model.language_model import Model, checked
from ffnmem.model.network import PUBLIC_SITES, Site
from ffnmem.model.places import At, as_place
from ffnmem.model.prompts import Passage, encode, excerpts, whole_text
from ffnmem.model.scope import isolated
from ffnmem.validation import as_list, check_choice, check_count, indices

Input = str | Fact | Passage


@isolated
def tokenize(
    model: Model, inputs: Input | Iterable[Input], *, length: int | None = None, predict: bool = False
) -> list[Passage]:
    """The model's input for each text, and for each usable wording of a fact.

    With `length` or `predict`, a text is cut into inputs of at most `length` tokens, by default the model's
    context. `predict` gives them targets: every next token, or in a masked model every seventh, masked.
    """
    vocabulary = checked(model).vocabulary
    if length is not None:
        check_count("length", length, minimum=1 + len(vocabulary.opening) + len(vocabulary.closing))
    passages: list[Passage] = []
    for one in as_list(inputs):
        if isinstance(one, Passage):
            passages.append(one)
        elif isinstance(one, Fact):
            passages += encode(model, one)
        elif not isinstance(one, str):
            raise ValueError(f"Expected texts, facts or the results of tokenize, not {one!r:.80}.")
        elif length or predict:
            passages += excerpts(model, [one], length=length, predict=predict)
        else:
            passages.append(whole_text(model, one))
    return passages


@isolated
def hidden_states(
    model: Model,
    inputs: Input | Iterable[Input],
    site: Site = "neurons",
    *,
    at: At = "all",
    each: Callable[[Passage, Float[Tensor, "layer position unit"]], Any] = lambda _, states: states,
) -> list[Any]:
    """For each input of `tokenize`, a site's values by layer, position and unit, in fp32 on the CPU.

    `each(passage, states)` is kept in place of the states, so that a long corpus needs little memory.
    """
    passages, at = tokenize(model, inputs), as_place(at)
    check_choice("site", site, [name for name in PUBLIC_SITES if name != "gate" or model.network.gated])
    kept = {}
    for batch in batches(model, sorted(dict.fromkeys(passages), key=len), "Reading states"):
        for passage, states in zip(batch.prompts, read_site(batch, at, site), strict=True):  # type: ignore[arg-type]
            kept[passage] = each(passage, states.cpu())
    return [kept[passage] for passage in passages]


@isolated
def unembed(
    model: Model,
    vectors: Float[Tensor, "*vector model"],
    *,
    written_by: int | None = None,
    corpus: Corpus | None = None,
) -> Float[Tensor, "*vector vocabulary"]:
    """The logits that the model would give if its last block had left `vectors` in the residual stream.

    With `written_by`, the vectors are instead taken as outputs of that layer's FFN, and are projected onto
    the vocabulary as `project_values` projects a value. A masked model's nonlinear head is then linearised at
    masked tokens of `corpus`.
    """
    vectors = torch.as_tensor(vectors).detach()
    if vectors.shape[-1:] != (checked(model).d_model,) or not vectors.numel():
        raise ValueError(f"Expected vectors of {model.d_model} numbers, not the shape {list(vectors.shape)}.")
    rows = vectors.reshape(-1, model.d_model).to(model.device, model.arithmetic)
    if written_by is None:
        logits = model.network.head(rows)
    else:
        (layer,) = indices("layer", [written_by], model.n_layers)
        readout = Readout(model, masked_text(model, corpus) if model.masked else ())
        logits = torch.cat(list(readout.logits([(layer, rows)])))
    return logits.float().cpu().reshape(*vectors.shape[:-1], -1)
