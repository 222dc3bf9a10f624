"""Tiny random models of transformers' architectures, and inputs for them."""

import contextlib
from pathlib import Path
from typing import Any

import torch
import transformers

# A configuration gets those of these sizes that it has.
SIZES = {
    "hidden_size d_model n_embd dim embed_dim embedding_size out_hidden_size": 64,
    "projection_dim vision_output_dim projector_input_dim projector_output_dim": 64,
    "intermediate_size intermediate_size_mlp d_ff ffn_dim hidden_dim n_inner": 128,
    "encoder_ffn_dim decoder_ffn_dim": 128,
    "moe_intermediate_size shared_expert_intermediate_size": 64,
    "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers depth": 2,
    "n_layer n_layers": 2,
    "num_attention_heads num_key_value_heads num_heads n_head n_heads": 2,
    "encoder_attention_heads decoder_attention_heads": 2,
    "linear_num_key_heads linear_num_value_heads": 2,
    "head_dim d_kv linear_key_head_dim linear_value_head_dim v_head_dim": 32,
    "q_lora_rank kv_lora_rank": 32,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim": 16,
    "num_local_experts num_experts n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "vocab_size": 128,
    "image_size": 32,
    "patch_size": 8,
}


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    sizes = {name: size for names, size in SIZES.items() for name in names.split()}
    layers = settings.get("num_hidden_layers")
    small = {}
    for name, value in settings.items():
        if name in ("moe_layers", "qk_head_dim"):  # these follow from the others
            continue
        if isinstance(value, dict) and "model_type" in value:
            small[name] = _shrunk(value)
        elif name in sizes and isinstance(value, int):
            small[name] = sizes[name]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            small[name] = value if value < 100 else 100 + len(small) % 28
        elif isinstance(value, list) and len(value) == layers and name != "architectures":
            small[name] = value[-2:]
        else:
            small[name] = value
    if "qk_rope_head_dim" in small and "head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small


def tiny_config(kind: Any) -> Any:
    return kind.config_class.from_dict(_shrunk(kind.config_class().to_dict()))


def save_tiny(architecture: str, folder: str | Path, **options: Any) -> None:
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    kind(tiny_config(kind)).to(torch.bfloat16).save_pretrained(folder, **options)


def load(folder: str | Path) -> Any:
    """The model, which must have no missing or unexpected key."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, loading = kind.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    assert not any(loading.values()), loading
    return model


def logits(model: Any) -> torch.Tensor:
    random = torch.Generator().manual_seed(1)
    config = model.config
    tokens = torch.arange(3, 19)[None]
    picture = torch.randn(1, 3, 32, 32, generator=random).bfloat16()
    inputs = {"input_ids": tokens}
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": picture}
    elif model.main_input_name == "input_features":
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        inputs = {"input_features": torch.randn(shape, generator=random).bfloat16()}
    elif config.model_type == "llava":
        patches = torch.full((1, 16), config.image_token_id)
        inputs = {"input_ids": torch.cat([patches, tokens], 1), "pixel_values": picture}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    with contextlib.suppress(AttributeError):
        config.use_cache = False
    with torch.no_grad():
        result = model.eval()(**inputs).logits
    assert result.isfinite().all()
    return result
