"""Settings for a tiny model of every tested architecture, as name: (model type, options of its config)."""

CONTEXT = 128
SIZE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "initializer_range": 0.2}
BLOCK = {**SIZE, "intermediate_size": 48, "max_position_embeddings": CONTEXT}
GROUPED = {**BLOCK, "num_key_value_heads": 2, "head_dim": 8}

_HALVED = {**BLOCK, "num_key_value_heads": 2}
_FULL = {**BLOCK, "num_key_value_heads": 4}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
_GPT2 = {**SIZE, "n_inner": 48, "n_positions": CONTEXT}
_OPT = {**SIZE, "ffn_dim": 48, "max_position_embeddings": CONTEXT, "init_std": 0.2}
_FALCON = {**SIZE, "ffn_hidden_size": 48}
_ROBERTA = {**BLOCK, "max_position_embeddings": CONTEXT + 2}
_GRANITE = {**_HALVED, "residual_multiplier": 0.22, "embedding_multiplier": 12.0, "logits_scaling": 8.0}
_GEMMA3 = {**GROUPED, **_WINDOWS, "query_pre_attn_scalar": 12}
_GEMMA4 = {**GROUPED, **_WINDOWS, "global_head_dim": 8}
_GEMMA4 |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 901}
_GEMMA4_KV = {**_GEMMA4, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
_GEMMA4_KV |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
_QWEN3_5 = {**GROUPED, "num_hidden_layers": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
_LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
_SHORT = {"original_max_position_embeddings": 64}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, **_SHORT}
_LONG_ROPE |= {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 3.0, 4.0]}
_ROUTED = {**GROUPED, "num_experts_per_tok": 2}
_NARROW = {"moe_intermediate_size": 16}
_SHARED = {"num_experts": 4, "shared_expert_intermediate_size": 24, **_NARROW}
_DENSE_FIRST = {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, **_NARROW}

DENSE = {
    "gpt2": ("gpt2", _GPT2),
    "gpt2crfm": ("gpt2", {**_GPT2, "scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
    "gptj": ("gptj", {**_GPT2, "rotary_dim": 4}),
    "gpt_neo": (
        "gpt_neo",
        {"hidden_size": 32, "num_layers": 4, "num_heads": 4, "intermediate_size": 48, "window_size": 4}
        | {"attention_types": [[["global", "local"], 2]], "initializer_range": 0.2},
    ),
    "gpt_neox": ("gpt_neox", BLOCK),
    "neoxseq": ("gpt_neox", {**BLOCK, "use_parallel_residual": False}),
    "bloom": ("bloom", SIZE),
    "opt": ("opt", _OPT),
    "opt350": ("opt", {**_OPT, "word_embed_proj_dim": 16, "do_layer_norm_before": False}),
    "falcon7": ("falcon", {**_FALCON, "multi_query": True, "parallel_attn": True}),
    "falcon40": ("falcon", {**_FALCON, "new_decoder_architecture": True, "num_kv_heads": 2}),
    "falconrw": (
        "falcon",
        {**_FALCON, "alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    ),
    "llama": ("llama", GROUPED),
    "llama3": ("llama", {**GROUPED, "tie_word_embeddings": True, "rope_parameters": _LLAMA3_ROPE}),
    "mistral": ("mistral", {**GROUPED, "sliding_window": 4}),
    "ministral3": ("ministral3", GROUPED),
    "qwen2": ("qwen2", GROUPED),
    "qwen2tied": ("qwen2", {**GROUPED, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", GROUPED),
    "qwen3wide": ("qwen3", {**GROUPED, "head_dim": 16}),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5mm": (
        "qwen3_5",
        {
            "text_config": {**_QWEN3_5, "linear_num_value_heads": 6, "linear_value_head_dim": 4},
            "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
        },
    ),
    "gemma1": ("gemma", GROUPED),
    "gemma2": ("gemma2", {**GROUPED, "sliding_window": 4, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3mm": (
        "gemma3",
        {"text_config": _GEMMA3, "vision_config": {**_VISION, "image_size": 16, "patch_size": 8}}
        | {"mm_tokens_per_image": 4},
    ),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4kv": ("gemma4_text", _GEMMA4_KV),
    "gemma4mm": (
        "gemma4",
        {
            "text_config": {**_GEMMA4_KV, "global_head_dim": 16, "use_double_wide_mlp": True},
            "vision_config": {**_VISION, "num_key_value_heads": 2, "head_dim": 8},
        },
    ),
    "phi2": ("phi", BLOCK),
    "phi3": ("phi3", {**_HALVED, "sliding_window": 4}),
    "phi3long": ("phi3", {**_HALVED, **_SHORT, "rope_parameters": _LONG_ROPE}),
    "phi4mini": ("phi3", {**_HALVED, "partial_rotary_factor": 0.75, "tie_word_embeddings": True}),
    "olmo": ("olmo", _FULL),
    "olmoclip": ("olmo", {**_FULL, "clip_qkv": 0.5}),
    "olmo2": ("olmo2", _FULL),
    "olmo3": ("olmo3", {**_FULL, **_WINDOWS}),
    "glm": ("glm", GROUPED),
    "glm4": ("glm4", GROUPED),
    "granite": ("granite", {**_GRANITE, "attention_multiplier": 0.1}),
    "minicpm3": (
        "minicpm3",
        {**_FULL, "q_lora_rank": 16, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4}
        | {"v_head_dim": 8, "scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 16},
    ),
    "cohere": ("cohere", _HALVED),
    "cohere2": ("cohere2", {**_HALVED, **_WINDOWS}),
    "smollm3": ("smollm3", {**GROUPED, "no_rope_layers": [1, 0, 1]}),
    "exaone4": ("exaone4", {**GROUPED, **_WINDOWS}),
    "stablelm": ("stablelm", _HALVED),
    "starcoder2": ("starcoder2", {**_HALVED, "sliding_window": 4}),
    "apertus": ("apertus", _HALVED),
    "ernie": ("ernie4_5", GROUPED),
    "hunyuan": ("hunyuan_v1_dense", GROUPED),
    "seed": ("seed_oss", GROUPED),
    "nemotron": ("nemotron", GROUPED),
    "bert": ("bert", BLOCK),
    "roberta": ("roberta", _ROBERTA),
    "xlm_roberta": ("xlm-roberta", _ROBERTA),
    "modernbert": ("modernbert", {**BLOCK, "local_attention": 4, "cls_token_id": 0, "sep_token_id": 2}),
}
MIXTURES = {
    "olmoe": ("olmoe", {**_FULL, "num_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": ("qwen3_moe", {**_ROUTED, "num_experts": 4, **_NARROW}),
    "mixtral": ("mixtral", {**_ROUTED, "num_local_experts": 4}),
    "gpt_oss": ("gpt_oss", {**_ROUTED, "num_local_experts": 4, "num_hidden_layers": 2}),
    "granitemoe": ("granitemoe", {**_GRANITE, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2_moe": ("qwen2_moe", {**_ROUTED, **_SHARED}),
    "glm4_moe": ("glm4_moe", {**_ROUTED, **_DENSE_FIRST, "routed_scaling_factor": 1.5}),
    "deepseek_v3": (
        "deepseek_v3",
        {**_FULL, **_DENSE_FIRST, "num_experts_per_tok": 2, "q_lora_rank": 16, "kv_lora_rank": 8}
        | {"qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 8},
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**_QWEN3_5, **_SHARED, "num_experts_per_tok": 2}),
}
CONFIGS = DENSE | MIXTURES
