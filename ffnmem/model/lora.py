"""PEFT adapters, merged into their base model's weights before the bridge reads those."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils import cached_file, find_adapter_config_file


def adapter_settings(origin: str, revision: str | None) -> dict[str, Any] | None:
    """The adapter's config, if the folder or repository holds a PEFT adapter."""
    if (file := find_adapter_config_file(origin, revision=revision)) is None:
        return None
    if find_spec("peft") is None:
        raise ValueError(
            'it is a PEFT adapter, which needs the peft library: pip install "ffnmem[adapters]".'
        )
    return json.loads(Path(file).read_text("utf-8"))


def has_file(origin: str, name: str, revision: str | None) -> bool:
    return (
        cached_file(origin, name, revision=revision, _raise_exceptions_for_missing_entries=False) is not None
    )


@contextmanager
def base_of(origin: str, settings: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    """The base model and its revision. If it shares the adapter's folder, transformers would load both."""
    if not Path(origin, "config.json").exists():
        if not settings.get("base_model_name_or_path"):
            raise ValueError("its adapter_config.json names no base model.")
        yield settings["base_model_name_or_path"], settings.get("revision")
        return
    with tempfile.TemporaryDirectory() as alone:
        for file in Path(origin).resolve().iterdir():
            if not file.name.startswith("adapter_"):
                Path(alone, file.name).symlink_to(file)
        yield alone, None


def attach(plain: Any, origin: str, revision: str | None) -> Any:
    """The model with the adapter beside its weights, as it was trained."""
    import peft

    config = peft.PeftConfig.from_pretrained(origin, revision=revision)
    if config.is_prompt_learning:
        raise ValueError(
            f"its adapter, a {type(config).__name__}, adds tokens and can't be merged into weights."
        )
    adapted = peft.PeftModel(plain, config)
    loading = adapted.load_adapter(origin, "default", torch_device="cpu", revision=revision)
    if unmatched := [*loading.missing_keys, *loading.unexpected_keys]:
        raise ValueError(f"its adapter's weights don't fit the base model, such as {unmatched[0]}.")
    return adapted.eval()


def merge(adapted: Any) -> Any:
    """Each adapted layer gets fp32 weights of its own: half would round the change, and a tie spread it."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    for layer in adapted.modules():
        if isinstance(layer, BaseTunerLayer):
            for name, weight in list(layer.get_base_layer().named_parameters(recurse=False)):
                setattr(layer.get_base_layer(), name, nn.Parameter(weight.detach().float().clone()))
    plain = adapted.merge_and_unload()
    if plain.get_input_embeddings().weight is not plain.get_output_embeddings().weight:
        plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = False
    return plain


def holds_adapter(model: nn.Module) -> bool:
    return any(type(module).__module__.startswith("peft.") for module in nn.Module.modules(model))
