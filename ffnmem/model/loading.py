"""Load a model onto a TransformerBridge, or say why it can't be used."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge import TransformerBridge
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
)

from ffnmem.model.language_model import Model
from ffnmem.model.network import Network
from ffnmem.model.quiet import quiet_libraries
from ffnmem.model.scope import isolated
from ffnmem.model.self_check import check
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
    device: str | torch.device | None = None,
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

    `device` defaults to a GPU if there is one, and `dtype` to float32; a bridge keeps its own. `prepend_bos`
    defaults to what the model's own tokenizer does. A model's own code runs only with `trust_remote_code`.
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
                bridge, tokenizer = source, _adopt(source, device, dtype, options)
            else:
                bridge, tokenizer = _boot(origin, _device(device), _DTYPES[dtype or "float32"], options)
            config = bridge.original_model.config
            network = Network(bridge, masked=_is_masked(config))
            template = chat_template(tokenizer, masked=network.masked, **asking)
            vocabulary = Vocabulary.of(
                tokenizer,
                masked=network.masked,
                prepend_bos=prepend_bos,
                context=bridge.cfg.n_ctx,
                template=template,
            )
            if not is_bridge:
                _share_tokenizer(bridge, vocabulary)
        except Exception as error:  # the libraries raise a dozen kinds for a wrong name or a broken file
            raise ValueError(f"Can't load {name}: {' '.join(str(error).split())}") from error

        recipe = {"source": None if is_bridge else origin, "dtype": dtype, "prepend_bos": prepend_bos}
        recipe |= {"device": device and str(device), "memory": memory, **options, **asking}
        model = Model(network, vocabulary, name, _commit(origin, revision), recipe, memory or _MEMORY)
        if memory is None and model.device.type == "cuda":
            model.memory = torch.cuda.mem_get_info(model.device)[0] // 2
        try:
            check(model)
        except (AttributeError, TypeError, IndexError, RuntimeError) as error:
            cause = " ".join(str(error).split())
            raise ValueError(
                f"{name} failed the self-check: {config.model_type} is unsupported ({cause})."
            ) from error
    return model


def _boot(origin: str, device: torch.device, dtype: torch.dtype, options: dict[str, Any]) -> tuple[Any, Any]:
    """Load the plain model first: the bridge alone would fill missing weights at random and add a BOS."""
    if (Path(origin).is_absolute() or origin.startswith(".")) and not Path(origin).is_dir():
        raise ValueError(f"there is no folder {origin}.")
    if Path(origin).is_dir() and not Path(origin, "config.json").exists():
        raise ValueError("its config.json is missing.")
    try:
        config = AutoConfig.from_pretrained(origin, **options)
    except OSError as error:
        raise ValueError(
            f"{'' if Path(origin).is_dir() else 'there is no such folder here. '}{error}"
        ) from error
    _refuse_unsupported(config)
    try:
        tokenizer = AutoTokenizer.from_pretrained(origin, **options)
    except Exception as error:
        raise ValueError(f"its tokenizer.json or vocabulary is missing or broken. {error}") from error
    if hasattr(tokenizer, "do_lower_case") and Path(origin).is_dir() and not Path(origin, _SETTINGS).exists():
        raise ValueError(f"its {_SETTINGS} is missing, and only that says whether text is lower-cased.")
    loader = AutoModelForMaskedLM if _is_masked(config) else AutoModelForCausalLM
    plain, loading = loader.from_pretrained(
        origin, config=config, dtype=dtype, attn_implementation="eager", output_loading_info=True, **options
    )
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(
            f"its checkpoint lacks {len(missing)} of a language model's weights, such as {missing[0]}."
        )
    plain.config.architectures = [type(plain).__name__]
    if type(plain).__name__ not in SUPPORTED_ARCHITECTURES:
        raise ValueError(f"TransformerLens has no adapter for {type(plain).__name__}.")
    bridge = TransformerBridge.boot_transformers(
        origin, hf_model=plain.to(device), tokenizer=copy.deepcopy(tokenizer), **options
    )
    return bridge.eval(), tokenizer


def _share_tokenizer(bridge: Any, vocabulary: Vocabulary) -> None:
    """Booting gives the bridge a tokenizer that adds a BOS. Make the bridge tokenise as ffnmem does."""
    tokenizer = vocabulary.tokenizer_copy()
    tokenizer.pad_token = bridge.tokenizer.pad_token
    bridge._tokenizer = tokenizer  # The public setter would add the BOS again.
    bridge.cfg.default_prepend_bos = bridge.cfg.tokenizer_prepends_bos = bool(vocabulary.opening)


def _adopt(bridge: Any, device: object, dtype: str | None, options: dict[str, Any]) -> Any:
    """Check a user's bridge, and return its tokenizer as it was before booting made it add a BOS."""
    _refuse_unsupported(bridge.original_model.config)
    if bridge.compatibility_mode:
        raise ValueError("compatibility mode rewrites the weights. Boot the bridge without it.")
    weight = next(bridge.original_model.parameters())
    elsewhere = device is not None and _device(device).type != weight.device.type
    if elsewhere or (dtype is not None and _DTYPES[dtype] != weight.dtype):
        raise ValueError(f"the bridge is {weight.dtype} on {weight.device}. Move it with bridge.to first.")
    if not bridge.tokenizer.name_or_path:
        return copy.deepcopy(bridge.tokenizer)
    tokenizer = AutoTokenizer.from_pretrained(bridge.tokenizer.name_or_path, **options)
    added = sorted(bridge.tokenizer.added_tokens_decoder.items())
    tokenizer.add_tokens([token for number, token in added if len(tokenizer) <= number < bridge.cfg.d_vocab])
    return tokenizer


def _refuse_unsupported(config: Any) -> None:
    if config.is_encoder_decoder:
        raise ValueError(f"{config.model_type} is an encoder-decoder model. Use a causal or a masked one.")
    if any((getattr(config.get_text_config(), name, None) or 0) > 1 for name in _EXPERT_COUNTS):
        raise ValueError(
            f"{config.model_type} is a mixture-of-experts model, whose layers have no single FFN."
        )


def _is_masked(config: Any) -> bool:
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)


def _commit(origin: str, revision: str | None) -> str | None:
    """The hub commit that the files came from. A folder has none."""
    if Path(origin).is_dir() or Path(origin).is_absolute():
        return None
    config = try_to_load_from_cache(origin, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else revision


def _device(device: Any) -> torch.device:
    if device is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    device = torch.device(device)
    if device.type != "cpu" and not torch.get_device_module(device).is_available():
        raise ValueError(f"this machine has no {device.type} device.")
    return device
