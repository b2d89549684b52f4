"""ModernBERT, whose classes also hold the `modern-*` presets."""

from isoflop.data.special_tokens import SpecialTokens
from isoflop.hub.families.bert import vocabulary_head
from isoflop.hub.family import Family, ModelClass, Record, Unsupported, require_value, within
from isoflop.models.config import ModelConfig

GLOBAL, LOCAL = "full_attention", "sliding_attention"


def _read(record: Record, config: ModelConfig) -> Record:
    """Transformers 5 lists each layer's kind and nests the rotary settings, where 4 had plain keys."""
    every = config.global_every
    if kinds := record.get("layer_types"):
        every = [*kinds[1:], GLOBAL].index(GLOBAL) + 1
        if kinds != [LOCAL if layer % every else GLOBAL for layer in range(config.layers)]:
            raise Unsupported("layer_types", kinds)
    values = {"global_every": every, "local_reach": record.get("local_attention", 128) // 2}
    for kind, name in {GLOBAL: "rotary_base", LOCAL: "local_rotary_base"}.items():
        rotary = (record.get("rope_parameters") or {}).get(kind) or {}
        require_value(rotary, "rope_type", "default")
        values[name] = float(rotary.get("rope_theta", getattr(config, name)))
    return values


def _write(config: ModelConfig, special: SpecialTokens) -> Record:
    return {
        "local_attention": 2 * config.local_reach,
        "classifier_dropout": config.dropout,
        "cls_token_id": special.start,
        "sep_token_id": special.end,
    }


BLOCK = {
    "attention/query": "attn.Wqkv",
    "attention/key": "attn.Wqkv",
    "attention/value": "attn.Wqkv",
    "attention/output": "attn.Wo",
    "feed_forward_norm": "mlp_norm",
    "feed_forward/gate": "mlp.Wi",
    "feed_forward/up": "mlp.Wi",
    "feed_forward/down": "mlp.Wo",
}
TRANSFORM = {"dense": "head.dense", "norm": "head.norm"}
POOLER, TOKEN_TRANSFORM = within("pooler/transform", "", TRANSFORM), within("tagger_transform", "", TRANSFORM)
MODERNBERT = Family(
    model_type="modernbert",
    name="ModernBert",
    prefix="model.",
    defaults=ModelConfig(
        vocabulary_size=50368,
        max_length=8192,
        layers=22,
        feed_forward_width=1152,
        segments=0,
        positions="rotary",
        rotary_base=160000.0,
        global_every=3,
        norm_first=True,
        norm_epsilon=1e-5,
        bias=False,
        gated=True,
        dropout=0.0,
        attention_dropout=0.0,
        pooler="transform",
    ),
    settings={
        "vocab_size": "vocabulary_size",
        "max_position_embeddings": "max_length",
        "num_hidden_layers": "layers",
        "hidden_size": "width",
        "intermediate_size": "feed_forward_width",
        "num_attention_heads": "heads",
        "global_attn_every_n_layers": "global_every",
        "global_rope_theta": "rotary_base",
        "local_rope_theta": "local_rotary_base",
        "norm_eps": "norm_epsilon",
        **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), "bias"),
        **dict.fromkeys(("hidden_activation", "classifier_activation"), "activation"),
        "embedding_dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "tie_word_embeddings": "tied_output",
        "classifier_pooling": "pooling",
    },
    fixed={"decoder_bias": True, "rope_scaling": None},
    read=_read,
    write=_write,
    backbone={
        "embeddings/words": "embeddings.tok_embeddings.weight",
        "embeddings/norm": "embeddings.norm",
        "encoder/blocks/attention_norm": "layers.{later_layer}.attn_norm",
        **within("encoder/blocks", "layers.{layer}.", BLOCK),
        "encoder/final_norm": "final_norm",
    },
    classes=(
        ModelClass("ForSequenceClassification", POOLER | {"classifier/output": "classifier"}),
        ModelClass("ForTokenClassification", TOKEN_TRANSFORM | {"tagger/output": "classifier"}),
        ModelClass("ForQuestionAnswering", TOKEN_TRANSFORM | {"span_head/output": "classifier"}),
        ModelClass("ForMaskedLM", vocabulary_head("head.dense", "head.norm", "decoder")),
        ModelClass("Model"),
    ),
)
