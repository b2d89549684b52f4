"""Llama 2, 3 and 3.1."""

from dataclasses import replace

from isoflop.data.special_tokens import SpecialTokens
from isoflop.hub.family import Family, ModelClass, Record, Unsupported, require_value, within
from isoflop.models.config import ModelConfig, RotaryScaling
from isoflop.models.presets import llama_2
from isoflop.settings import override

SCALING = {
    "factor": "factor",
    "low_freq_factor": "low_frequency_factor",
    "high_freq_factor": "high_frequency_factor",
    "original_max_position_embeddings": "original_length",
}


def _read(record: Record, config: ModelConfig) -> Record:
    """Transformers 5 keeps in `rope_parameters` what 4 had in `rope_theta` and `rope_scaling`."""
    if config.width % config.heads:  # Transformers refuses this, whatever the width of a head
        raise Unsupported("num_attention_heads", config.heads)
    rotary = record.get("rope_scaling") or record.get("rope_parameters") or {}
    require_value(record | rotary, "partial_rotary_factor", 1)
    values: Record = {"rotary_base": float(rotary.get("rope_theta", config.rotary_base))}
    kind = rotary.get("rope_type", rotary.get("type", "default"))
    if kind == "llama3":
        values["rotary_scaling"] = override(RotaryScaling(), {name: rotary.get(key) for key, name in SCALING.items()})
    elif kind != "default":
        raise Unsupported("rope_type", kind)
    return values


def _write(config: ModelConfig, special: SpecialTokens) -> Record:
    if config.rotary_scaling is None:
        return {}
    scaling = {key: getattr(config.rotary_scaling, name) for key, name in SCALING.items()}
    return {"rope_scaling": {"rope_type": "llama3", **scaling}}


BLOCK = {
    "attention_norm": "input_layernorm",
    "attention/query": "self_attn.q_proj",
    "attention/key": "self_attn.k_proj",
    "attention/value": "self_attn.v_proj",
    "attention/output": "self_attn.o_proj",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward/gate": "mlp.gate_proj",
    "feed_forward/up": "mlp.up_proj",
    "feed_forward/down": "mlp.down_proj",
}
LLAMA = Family(
    model_type="llama",
    name="Llama",
    prefix="model.",
    defaults=replace(llama_2(32, 4096, 11008, 32, 32), key_value_heads=None, max_length=2048, norm_epsilon=1e-6),
    settings={
        "vocab_size": "vocabulary_size",
        "max_position_embeddings": "max_length",
        "num_hidden_layers": "layers",
        "hidden_size": "width",
        "intermediate_size": "feed_forward_width",
        "num_attention_heads": "heads",
        "num_key_value_heads": "key_value_heads",
        "head_dim": "head_width",
        "rope_theta": "rotary_base",
        "rms_norm_eps": "norm_epsilon",
        "hidden_act": "activation",
        "attention_dropout": "attention_dropout",
        "tie_word_embeddings": "tied_output",
    },
    fixed={"attention_bias": False, "mlp_bias": False, "token_classification_bias": True},
    read=_read,
    write=_write,
    backbone={
        "embeddings/words": "embed_tokens.weight",
        **within("decoder/blocks", "layers.{layer}.", BLOCK),
        "decoder/final_norm": "norm",
    },
    classes=(
        ModelClass("ForSequenceClassification", {"classifier/output": "score"}),
        ModelClass("ForTokenClassification", {"tagger/output": "score"}),
        ModelClass("ForQuestionAnswering", {"span_head/output": "qa_outputs"}, prefix="transformer."),
        ModelClass("ForCausalLM", {"vocabulary_head/output": "lm_head"}),
        ModelClass("Model"),
    ),
)
