"""Tiny random models of any architecture of transformers, and one forward pass through them."""

import copy
import inspect
import re
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

CLASSES = 101
MOST_PARAMETERS = 2e7
SIZES = (
    (r"(\w+_)?vocab_size(_per_layer_input)?", CLASSES),
    (r"(pad|decoder_start)_token_id|pad_index", 0),
    (r"(bos|eos)_token_id", 1),
    (r"hidden_size|n_embd|d_model|dim|emb(ed)?_dim|embedding_(size|dim)|word_embed_proj_dim|out_hidden_size", 64),
    (r"attention_hidden_size|max_position_embeddings|n_positions", 64),
    (r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|head_dim)|d_ff|dff|n_inner|hidden_dim|d_kv|\w+_lora_rank", 32),
    (r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth|num_blocks", 2),
    (r"(num|n|(en|de)coder)_(attention_|key_value_)?heads?|num_experts_per_tok(en)?|moe_(top_?)?k", 2),
    (r"(moe_)?num_(local_)?experts|n_routed_experts", 4),
    (r"rotary_dim", 16),
    (r"n_group|topk_group|n_shared_experts", 1),
)
"""Patterns of settings, each with its small value."""
FALLBACKS = (
    {},
    {"head_dim": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "qk_head_dim": 32},
    {"num_heads": 4, "mamba_n_heads": 4, "mamba_d_head": 32, "n_groups": 1, "mamba_d_state": 8, "mamba_chunk_size": 8},
    {"num_hidden_layers": 4, "num_key_value_heads": 2, "num_kv_shared_layers": 0},
    {"num_hidden_layers": None, "num_layers": None},
    {"num_hidden_layers": None, "head_dim": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "qk_head_dim": 32},
    {"num_hidden_layers": None, "attention_hidden_size": 128, "attention_head_dim": 64, "n_mamba_heads": 2},
    {"num_experts_per_tok": 1, "num_attention_heads": 4, "layer_types": ["conv", "full_attention"]},
    {"num_experts_per_tok": 1, "num_attention_heads": 4, "num_key_value_heads": 2},
    {"qk_rope_head_dim": None, "qk_nope_head_dim": None, "qk_head_dim": None, "head_dim": None, "v_head_dim": None},
    {"head_dim": 64, "hidden_size": 128},
    {"head_dim": 128, "hidden_size": 256, "max_position_embeddings": 256},
)
"""Changes to those values, for architectures whose sizes must fit in other ways. None keeps a default."""


class Architecture(NamedTuple):
    model_type: str
    name: str
    """The name of its class."""
    kind: str


def architectures() -> list[Architecture]:
    found: dict[tuple[str, str], Architecture] = {}
    for kind, names in (
        ("seq2seq", auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
        ("causal", auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        ("masked", auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
        ("seq2seq", auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
        ("causal", auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    ):
        for model_type, name in names.items():
            known = found.setdefault((model_type, name), Architecture(model_type, name, kind))
            if {known.kind, kind} == {"causal", "masked"}:
                found[model_type, name] = known._replace(kind="causal or masked")
    return sorted(found.values())


def config_of(architecture: Architecture, **settings: Any) -> Any:
    if architecture.model_type in transformers.CONFIG_MAPPING:
        return transformers.AutoConfig.for_model(architecture.model_type, **settings)
    return getattr(transformers, architecture.name).config_class(**settings)


def as_saved(architecture: Architecture) -> Architecture:
    """A class that takes only the text side of its model type's settings saves them under a type of their own."""
    config = config_of(architecture)
    own = getattr(transformers, architecture.name).config_class
    is_text_side = not isinstance(config, own) and isinstance(config.get_text_config(), own)
    return architecture._replace(model_type=own.model_type) if is_text_side else architecture


def _small(config: Any, fallback: dict[str, Any], is_decoder: bool, fills: bool) -> dict[str, Any]:
    """Unless it `fills` them, sizes that are None stay so."""
    changes: dict[str, Any] = {}
    for name, value in config.to_dict().items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            changes[name] = {"model_type": part.model_type} | _small(part, fallback, is_decoder, fills)
        elif name in fallback:
            changes |= {} if fallback[name] is None else {name: fallback[name]}
        elif name == "is_decoder" and is_decoder:
            changes[name] = True
        elif name.endswith("token_id") or type(value) is int or (value is None and fills):
            changes.update((name, size) for pattern, size in SIZES if re.fullmatch(pattern, name))
    return changes


def small_settings(architecture: Architecture) -> list[dict[str, Any]]:
    """Settings to try, in order."""
    config = config_of(architecture)
    is_decoder = architecture.kind == "causal" and not getattr(config, "is_encoder_decoder", False)
    return [_small(config, fallback, is_decoder, fills) for fills in (True, False) for fallback in FALLBACKS]


@torch.no_grad()
def build(architecture: Architecture, settings: dict[str, Any]) -> Any:
    """Each parameter is moved off its first value, so that no bias is 0 and no norm's weight is 1."""
    model = getattr(transformers, architecture.name)(config_of(architecture, **copy.deepcopy(settings))).eval()
    biases = [buffer for name, buffer in model.named_buffers() if name.endswith("logits_bias")]
    for tensor in (*model.parameters(), *biases):
        tensor += torch.randn_like(tensor) / (2 if len(tensor.shape) == 2 and len(tensor) >= CLASSES else 8)
    return model


class Dump(NamedTuple):
    inputs: dict[str, torch.Tensor]
    hidden: torch.Tensor
    """The last hidden states, as the model returns them."""
    head_input: torch.Tensor | None
    logits: torch.Tensor
    is_seq2seq: bool


def last_layer(model: Any) -> Any:
    return model.get_output_embeddings() or getattr(model, "lm_head", None)


@torch.no_grad()
def forward(model: Any) -> Dump:
    """Two sequences of seven tokens, of which the second ends in padding."""
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    inputs = {"input_ids": torch.randint(3, CLASSES - 12, mask.shape), "attention_mask": mask}
    parameters = inspect.signature(model.forward).parameters
    if is_seq2seq := "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = torch.randint(3, CLASSES - 12, mask.shape)
    if "input_ids" not in parameters:  # it listens
        config = model.config
        sound = torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)
        inputs = {"input_features": sound, "decoder_input_ids": inputs["decoder_input_ids"]}
    seen = []
    if isinstance(layer := last_layer(model), torch.nn.Module):
        layer.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    out = model(**inputs, output_hidden_states=True, use_cache=False)
    hidden = (out.decoder_hidden_states if is_seq2seq else out.hidden_states)[-1]
    if not out.logits.isfinite().any():
        raise ValueError("the logits are not finite")
    return Dump(inputs, hidden, seen[-1] if seen else None, out.logits, is_seq2seq)
