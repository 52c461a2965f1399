"""A model's word embeddings."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from ffnmem.model.language_model import Model


def word_embeddings(model: Model, ids: Sequence[int]) -> Float[Tensor, "token model"]:
    """The vectors that a passage's `noise` is added to. Gemma's are larger than its weights."""
    with model.network.running():
        return model.bridge.embed(torch.tensor([list(ids)], device=model.device))[0].float()
