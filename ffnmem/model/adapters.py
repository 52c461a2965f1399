"""TransformerLens adapters for the masked models that it lacks."""

from typing import Any

from transformer_lens.factories.architecture_adapter_factory import (
    SUPPORTED_ARCHITECTURES,
    ArchitectureAdapterFactory,
)
from transformer_lens.model_bridge import generalized_components as parts
from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter


class ModernBertAdapter(ArchitectureAdapter):
    supports_generation = False

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        cfg.gated_mlp, cfg.normalization_type, cfg.positional_embedding_type = True, "LN", "rotary"

        def norm(name: str) -> Any:
            return parts.NormalizationBridge(name=name, config=cfg, use_native_layernorm_autograd=True)

        attention = parts.AttentionBridge(
            name="attn",
            config=cfg,
            submodules={"o": parts.LinearBridge("Wo")},
            maintain_native_attention=True,
        )
        mlp = parts.JointGateUpMLPBridge(
            name="mlp", config=cfg, submodules={"out": parts.LinearBridge("Wo")}, fused_attr="Wi"
        )
        block = {"ln1": norm("attn_norm"), "attn": attention, "ln2": norm("mlp_norm"), "mlp": mlp}
        self.component_mapping = {
            "embed": parts.EmbeddingBridge(name="model.embeddings.tok_embeddings"),
            "embed_ln": norm("model.embeddings.norm"),
            "blocks": parts.block.DelegatedAttentionBlockBridge("model.layers", config=cfg, submodules=block),
            "ln_final": norm("model.final_norm"),
            "mlm_head": parts.LinearBridge("head.dense"),
            "head_ln": norm("head.norm"),
            "unembed": parts.UnembeddingBridge(name="decoder"),
        }


# XLM-R has RoBERTa's modules under the same names.
_OWN = {
    "ModernBertForMaskedLM": ModernBertAdapter,
    "XLMRobertaForMaskedLM": SUPPORTED_ARCHITECTURES["RobertaForMaskedLM"],
}


def require_adapter(architecture: str) -> None:
    """An adapter that TransformerLens has, or that the user has registered with it, comes before ours."""
    ArchitectureAdapterFactory.discover_entry_points()
    if architecture not in ArchitectureAdapterFactory._adapters:
        if architecture not in _OWN:
            raise ValueError(f"TransformerLens has no adapter for {architecture}.")
        ArchitectureAdapterFactory.register_adapter(architecture, _OWN[architecture])
