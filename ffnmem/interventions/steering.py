"""Activation steering: add a vector to a site."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from ffnmem.engine.variants import Change, Steps
from ffnmem.interventions.base import Intervention
from ffnmem.model.language_model import Model
from ffnmem.model.network import PUBLIC_SITES, Site
from ffnmem.model.places import At, as_place
from ffnmem.validation import check_choice, indices


@dataclass(frozen=True)
class Steer(Intervention):
    """Add `vector`, which has a number for each unit, to `site` of `layer` at the positions `at`."""

    vector: Any = field(repr=False)
    _: KW_ONLY
    layer: int
    site: Site = "residual"
    at: At = "all"

    def __post_init__(self) -> None:
        # BERT and models with parallel blocks have no one tensor to change between attention and the FFN.
        check_choice("site", self.site, [name for name in PUBLIC_SITES if name != "middle"])
        try:
            vector = torch.as_tensor(self.vector, dtype=torch.float32)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"vector must hold numbers, not {self.vector!r:.80}.") from error
        if vector.ndim != 1 or not vector.isfinite().all():
            raise ValueError("vector must be one row of finite numbers.")
        vars(self).update(vector=tuple(vector.tolist()), at=as_place(self.at))

    def steps(self, model: Model) -> Steps:
        (layer,) = indices("layer", [self.layer], model.n_layers)
        if self.site == "gate" and not model.network.gated:
            raise ValueError(f"The FFNs of {model.name} have no gate.")
        width = model.n_neurons if self.site in ("up", "gate", "neurons") else model.d_model
        width = model.n_heads * model.head_size if self.site == "channels" else width
        if len(self.vector) != width:
            raise ValueError(f"The site {self.site!r} has {width} units, and the vector {len(self.vector)}.")
        shift = torch.tensor(self.vector, device=model.device)
        return lambda passage: [Change(self.site, layer, passage.positions(self.at), shift=shift)]
