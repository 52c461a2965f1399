"""Load a model onto a TransformerBridge, or say why it can't be used."""

import copy
import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
)

from ffnmem.model import lora, placement
from ffnmem.model.adapters import require_adapter
from ffnmem.model.language_model import Model
from ffnmem.model.network import Network
from ffnmem.model.quiet import quiet_libraries
from ffnmem.model.scope import isolated
from ffnmem.model.self_check import MISUSE, Reference, check
from ffnmem.model.templates import chat_template
from ffnmem.model.vocabulary import Vocabulary
from ffnmem.validation import check_choice, check_count

_DTYPES = {
    **dict.fromkeys(["float32", "fp32"], torch.float32),
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16"], torch.float16),
}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_SETTINGS = "tokenizer_config.json"
_MEMORY = 2 * 2**30


@isolated
def load_model(
    source: str | os.PathLike[str] | TransformerBridge,
    *,
    device: placement.Device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    prepend_bos: bool | None = None,
    chat: bool | None = None,
    system: str | None = None,
    thinking: bool = False,
    trust_remote_code: bool = False,
    memory: int | None = None,
) -> Model:
    """Load a causal or masked language model from a hub name, a folder or a `TransformerBridge`.

    A PEFT adapter is merged into its base model. `device` defaults to a GPU other than MPS, if there is one;
    `"auto"` or one of Accelerate's device maps spreads the model over several. `dtype` is what the weights
    are stored in, and all arithmetic is in float32. It defaults to float32, or for more than two billion
    parameters to the checkpoint's own. A bridge keeps its device and dtype.

    `prepend_bos` defaults to what the tokenizer does. A model's own code runs only with `trust_remote_code`.
    `memory` is the budget in bytes for working tensors: 2 GiB, or on CUDA half of what is free.

    Questions go through the tokenizer's chat template if it has one, unless `chat` is False. `system` is the
    system prompt, and `thinking` lets a reasoning model think before it replies.
    """
    if dtype is not None:
        dtype = str(dtype).removeprefix("torch.")
        check_choice("dtype", dtype, _DTYPES)
    if memory is not None:
        check_count("memory", memory)
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    asking: dict[str, Any] = {"chat": chat, "system": system, "thinking": thinking}
    is_bridge = isinstance(source, TransformerBridge)
    if not is_bridge and not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"A model is a hub name, a folder or a TransformerBridge, not a {type(source).__name__}."
        )
    origin = source.cfg.model_name if isinstance(source, TransformerBridge) else os.path.expanduser(source)  # noqa: PTH111
    name = Path(origin).resolve().name if Path(origin).is_absolute() or Path(origin).is_dir() else origin

    bridge: Any
    with quiet_libraries(), torch.random.fork_rng(devices=[]):
        try:
            if is_bridge:
                bridge, tokenizer, reference = source, _adopt(source, device, dtype, options), None
            else:
                bridge, tokenizer, reference = _boot(origin, device, _DTYPES.get(dtype or ""), options)
            config = bridge.original_model.config
            network = Network(bridge, masked=_is_masked(config))
            if _expects_experts(config) and not network.n_experts:
                raise ValueError(
                    f"the experts of {config.model_type} lie outside its FFNs, which is unsupported."
                )
            template = chat_template(tokenizer, masked=network.masked, **asking)
            vocabulary = Vocabulary.of(
                tokenizer,
                masked=network.masked,
                prepend_bos=prepend_bos,
                context=_context(bridge),
                template=template,
            )
            if not is_bridge:
                _share_tokenizer(bridge, vocabulary)
        except Exception as error:  # the libraries raise a dozen kinds for a wrong name or a broken file
            raise ValueError(f"Can't load {name}: {' '.join(str(error).split())}") from error

        recipe = {"source": None if is_bridge else origin, "dtype": dtype, "prepend_bos": prepend_bos}
        recipe |= {"device": _as_text(device), "memory": memory, **options, **asking}
        # A bridge doesn't record the revision that it was booted at.
        commit = None if is_bridge and revision is None else _commit(origin, revision)
        model = Model(network, vocabulary, name, commit, recipe, memory or _MEMORY)
        if memory is None and model.device.type == "cuda":
            devices = {weight.device for weight in network.hf.parameters() if weight.is_cuda}
            model.memory = min(torch.cuda.mem_get_info(one)[0] for one in devices) // 2
        try:
            check(model, reference or Reference.of_bridge(network, tokenizer))
        except MISUSE as error:
            cause = " ".join(str(error).split())
            raise ValueError(
                f"{name} failed the self-check: {config.model_type} is unsupported ({cause})."
            ) from error
    return model


def _boot(
    origin: str, device: Any, dtype: torch.dtype | None, options: dict[str, Any]
) -> tuple[Any, Any, Any]:
    """The bridge, the tokenizer, and the plain model's logits from before the bridge was built.

    Booting by name would fill missing weights at random, add a BOS, and run pip for a multimodal model.
    """
    _check_folder(origin)
    try:
        adapter = lora.adapter_settings(origin, options["revision"])
    except OSError as error:
        raise ValueError(f"there is no such folder here. {error}") from error
    bases = nullcontext((origin, options["revision"])) if adapter is None else lora.base_of(origin, adapter)
    with bases as (base, revision):
        base_options = options | {"revision": revision}
        config = _config(base, base_options)
        own_words = adapter is not None and lora.has_file(origin, _SETTINGS, options["revision"])
        tokenizer = _tokenizer(origin, options) if own_words else _tokenizer(base, base_options)
        plain = _plain_model(base, config, placement.device_map(device), dtype, base_options)
    architecture = type(plain).__name__
    require_adapter(architecture)
    if adapter is not None:
        plain = lora.attach(plain, origin, options["revision"])
    reference = Reference.of(plain, tokenizer)
    if adapter is not None:
        plain = lora.merge(plain)
    plain.config.architectures = [architecture]
    described = {"hf_config": copy.deepcopy(plain.config), "model_name": origin}
    bridge = build_bridge_from_module(plain, architecture, tokenizer=copy.deepcopy(tokenizer), **described)
    return bridge.eval(), tokenizer, reference


def _check_folder(origin: str) -> None:
    if (Path(origin).is_absolute() or origin.startswith(".")) and not Path(origin).is_dir():
        raise ValueError(f"there is no folder {origin}.")


def _config(origin: str, options: dict[str, Any]) -> Any:
    _check_folder(origin)
    if Path(origin).is_dir() and not Path(origin, "config.json").exists():
        raise ValueError("its config.json is missing.")
    try:
        config = AutoConfig.from_pretrained(origin, **options)
    except OSError as error:
        raise ValueError(
            f"{'' if Path(origin).is_dir() else 'there is no such folder here. '}{error}"
        ) from error
    _refuse_unsupported(config)
    return config


def _tokenizer(origin: str, options: dict[str, Any]) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(origin, **options)
    except Exception as error:
        raise ValueError(f"its tokenizer.json or vocabulary is missing or broken. {error}") from error
    if hasattr(tokenizer, "do_lower_case") and Path(origin).is_dir() and not Path(origin, _SETTINGS).exists():
        raise ValueError(f"its {_SETTINGS} is missing, and only that says whether text is lower-cased.")
    return tokenizer


def _plain_model(
    origin: str, config: Any, devices: Any, dtype: torch.dtype | None, options: dict[str, Any]
) -> Any:
    loader = AutoModelForMaskedLM if _is_masked(config) else AutoModelForCausalLM
    widened = dtype == torch.float32 or (dtype is None and placement.saved_dtype(config) == torch.float32)
    empty = None if widened else placement.without_weights(loader, config, options["trust_remote_code"])
    settings = {"attn_implementation": "eager", "experts_implementation": "eager", "device_map": devices}
    settings["dtype"] = torch.float32 if empty is None else dtype or placement.default_dtype(config, empty)
    plain, loading = loader.from_pretrained(
        origin, config=config, output_loading_info=True, **settings, **options
    )
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(
            f"its checkpoint lacks {len(missing)} of a language model's weights, such as {missing[0]}."
        )
    placement.refuse_offloaded(plain)
    if empty is not None:
        placement.restore_constants(plain, empty)
    return plain


def _share_tokenizer(bridge: Any, vocabulary: Vocabulary) -> None:
    """Booting gives the bridge a tokenizer that adds a BOS. Make the bridge tokenise as ffnmem does."""
    tokenizer = vocabulary.tokenizer_copy()
    tokenizer.pad_token = bridge.tokenizer.pad_token
    bridge._tokenizer = tokenizer  # The public setter would add the BOS again.
    bridge.cfg.default_prepend_bos = bridge.cfg.tokenizer_prepends_bos = bool(vocabulary.opening)


def _adopt(bridge: Any, device: Any, dtype: str | None, options: dict[str, Any]) -> Any:
    """Check a user's bridge, and return its tokenizer as it was before booting made it add a BOS."""
    _refuse_unsupported(bridge.original_model.config)
    if bridge.compatibility_mode:
        raise ValueError("compatibility mode rewrites the weights. Boot the bridge without it.")
    if lora.holds_adapter(bridge.original_model):
        raise ValueError(
            "the bridge can miss an adapter that isn't merged. Pass the adapter's folder instead."
        )
    placement.refuse_offloaded(bridge.original_model)
    weight = next(bridge.original_model.parameters())
    named = isinstance(device, str | torch.device) and device != "auto"
    elsewhere = named and placement.device_map(device)[""].type != weight.device.type
    if elsewhere or (dtype is not None and _DTYPES[dtype] != weight.dtype):
        raise ValueError(f"the bridge is {weight.dtype} on {weight.device}. Move it with bridge.to first.")
    if not bridge.tokenizer.name_or_path:
        return copy.deepcopy(bridge.tokenizer)
    tokenizer = AutoTokenizer.from_pretrained(bridge.tokenizer.name_or_path, **options)
    if not tokenizer.get_vocab().items() <= bridge.tokenizer.get_vocab().items():
        raise ValueError("the bridge's tokenizer is not that of the main branch. Give its revision=.")
    added = sorted(bridge.tokenizer.added_tokens_decoder.items())
    tokenizer.add_tokens([token for number, token in added if len(tokenizer) <= number < bridge.cfg.d_vocab])
    return tokenizer


def _refuse_unsupported(config: Any) -> None:
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder model. Use a causal or a masked one.")


def _expects_experts(config: Any) -> bool:
    text = config.get_text_config()
    counts = (getattr(text, name, None) or 0 for name in _EXPERT_COUNTS)
    return getattr(text, "enable_moe_block", True) and max(counts) > 1


def _context(bridge: Any) -> int:
    """Past its original length LongRoPE rescales every position, so a prompt would depend on its batch."""
    rope = getattr(bridge.original_model.config.get_text_config(), "rope_parameters", None) or {}
    return (
        rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else bridge.cfg.n_ctx
    )


def _is_masked(config: Any) -> bool:
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)


def _commit(origin: str, revision: str | None) -> str | None:
    """The hub commit that the files came from. A folder has none."""
    if Path(origin).is_dir() or Path(origin).is_absolute():
        return None
    files = (
        try_to_load_from_cache(origin, name, revision=revision)
        for name in ("config.json", "adapter_config.json")
    )
    return next((Path(file).parent.name for file in files if isinstance(file, str)), revision)


def _as_text(device: placement.Device | None) -> Any:
    if isinstance(device, Mapping):
        return {name: one if isinstance(one, int) else str(one) for name, one in device.items()}
    return None if device is None else str(device)
