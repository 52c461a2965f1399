"""The devices that a model's weights go to, and the precision that they are kept in."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import init_empty_weights

from ffnmem.model.widening import HALVES

Device = str | torch.device | Mapping[str, str | int | torch.device]

# Widening each weight as it is used costs up to half the speed, so smaller models are widened once.
_MOST_PARAMETERS_WIDENED = 2 * 10**9


def device_map(device: Device | None) -> Any:
    """Accelerate's map. MPS is never chosen unasked, because TransformerLens finds wrong results there."""
    if isinstance(device, Mapping):
        return dict(device)
    if device is None or device == "auto":
        found = torch.accelerator.current_accelerator(check_available=True)
        if found is None or found.type == "mps":
            return {"": torch.device("cpu")}
        return device or {"": found}
    device = torch.device(device)
    if device.type != "cpu" and not torch.get_device_module(device).is_available():
        raise ValueError(f"this machine has no {device.type} device.")
    return {"": device}


def refuse_offloaded(model: Any) -> None:
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError(
            'its weights don\'t fit on the devices without offloading. Try dtype="bf16", or device="cpu".'
        )


def without_weights(loader: Any, config: Any, trust_remote_code: bool) -> Any:
    """The model in fp32, with its buffers but with no memory for its parameters."""
    with init_empty_weights(include_buffers=False):
        empty = loader.from_config(
            copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust_remote_code
        )
    empty.tie_weights()
    return empty


def saved_dtype(config: Any) -> torch.dtype:
    saved = config.dtype or config.get_text_config().dtype
    return saved if saved in HALVES else torch.float32


def default_dtype(config: Any, empty: Any) -> torch.dtype:
    """Neither choice rounds a weight."""
    return saved_dtype(config) if empty.num_parameters() > _MOST_PARAMETERS_WIDENED else torch.float32


def restore_constants(plain: Any, empty: Any) -> None:
    """Loading in half precision rounds the constants that a model computes, such as Gemma's √d."""
    saved, exact = plain.state_dict().keys(), dict(empty.named_buffers())
    for name, buffer in list(plain.named_buffers()):
        if buffer.dtype in HALVES:
            owner, _, leaf = name.rpartition(".")
            whole = buffer.float() if name in saved else exact[name].to(buffer.device)
            setattr(plain.get_submodule(owner), leaf, whole)
