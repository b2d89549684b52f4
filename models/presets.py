"""Named models. A published preset keeps its paper's shape for good; `modern-*` is this project's own."""

from dataclasses import replace

from isoflop.errors import unknown
from isoflop.models.config import ModelConfig, RotaryScaling

BERT_BASE = ModelConfig()
BERT_LARGE = ModelConfig(layers=24, width=1024, feed_forward_width=4096, heads=16)
# The ELECTRA paper's BERT-Small, not the 4-layer model of the same name by Turc et al.
BERT_SMALL = ModelConfig(width=256, feed_forward_width=1024, heads=4, embedding_width=128)
ROBERTA = {"segments": 1, "position_offset": 2, "norm_epsilon": 1e-5}


def modern(layers: int, width: int, heads: int, vocabulary_size: int) -> ModelConfig:
    """Pre-norm, rotary, gated, without biases or dropout: a ModernBERT whose every layer attends globally."""
    return ModelConfig(
        vocabulary_size=vocabulary_size,
        layers=layers,
        width=width,
        feed_forward_width=2 * width,
        heads=heads,
        segments=0,
        positions="rotary",
        norm_first=True,
        norm_epsilon=1e-5,
        bias=False,
        gated=True,
        dropout=0.0,
        attention_dropout=0.0,
        pooler="transform",
        pooling="mean",
        initializer="fan_in",
    )


def t5(layers: int, width: int, feed_forward_width: int, heads: int, head_width: int = 64) -> ModelConfig:
    return ModelConfig(
        architecture="encoder_decoder",
        vocabulary_size=32128,
        layers=layers,
        width=width,
        feed_forward_width=feed_forward_width,
        heads=heads,
        head_width=head_width,
        embedding_norm=False,
        segments=0,
        positions="relative",
        norm="rms",
        norm_first=True,
        norm_epsilon=1e-6,
        bias=False,
        activation="relu",
        scale_attention=False,
        extra_dropout=True,
        scale_output=True,
        initializer="fan_in",
    )


def t5_1_1(layers: int, width: int, feed_forward_width: int, heads: int) -> ModelConfig:
    original = t5(layers, width, feed_forward_width, heads)
    return replace(original, activation="gelu_tanh", gated=True, tied_output=False, scale_output=False)


def llama_2(layers: int, width: int, feed_forward_width: int, heads: int, key_value_heads: int) -> ModelConfig:
    return ModelConfig(
        architecture="decoder",
        vocabulary_size=32000,
        max_length=4096,
        layers=layers,
        width=width,
        feed_forward_width=feed_forward_width,
        heads=heads,
        key_value_heads=key_value_heads,
        embedding_norm=False,
        segments=0,
        positions="rotary",
        norm="rms",
        norm_first=True,
        norm_epsilon=1e-5,
        bias=False,
        activation="silu",
        gated=True,
        dropout=0.0,
        attention_dropout=0.0,
        tied_output=False,
    )


def llama_3(layers: int, width: int, feed_forward_width: int, heads: int) -> ModelConfig:
    earlier = llama_2(layers, width, feed_forward_width, heads, key_value_heads=8)
    return replace(earlier, vocabulary_size=128256, max_length=8192, rotary_base=500000.0)


def llama_3_1(layers: int, width: int, feed_forward_width: int, heads: int) -> ModelConfig:
    earlier = llama_3(layers, width, feed_forward_width, heads)
    return replace(earlier, max_length=131072, rotary_scaling=RotaryScaling())


PRESETS = {
    "bert-small": BERT_SMALL,
    "bert-base": BERT_BASE,
    "bert-large": BERT_LARGE,
    "electra-small": replace(BERT_SMALL, pooler="gelu"),
    "electra-base": replace(BERT_BASE, pooler="gelu"),
    "electra-large": replace(BERT_LARGE, pooler="gelu"),
    # Only the first layer sees beyond two neighbours to each side, which a model of this size is slow to learn alone.
    "modern-nano": replace(modern(layers=3, width=64, heads=4, vocabulary_size=4096), global_every=3, local_reach=2),
    "modern-micro": modern(layers=2, width=96, heads=3, vocabulary_size=2048),
    "modern-tiny": modern(layers=3, width=128, heads=2, vocabulary_size=4096),
    "modern-mini": modern(layers=6, width=192, heads=3, vocabulary_size=8192),
    "modern-small": modern(layers=12, width=256, heads=4, vocabulary_size=16384),
    "modern-base": modern(layers=16, width=768, heads=12, vocabulary_size=32768),
    "modern-large": modern(layers=28, width=1024, heads=16, vocabulary_size=32768),
    "bert-base-cased": replace(BERT_BASE, vocabulary_size=28996),
    "bert-base-multilingual": replace(BERT_BASE, vocabulary_size=119547),
    "roberta-base": replace(BERT_BASE, vocabulary_size=50265, **ROBERTA),  # type: ignore[arg-type]
    "roberta-large": replace(BERT_LARGE, vocabulary_size=50265, **ROBERTA),  # type: ignore[arg-type]
    "xlm-roberta-base": replace(BERT_BASE, vocabulary_size=250002, **ROBERTA),  # type: ignore[arg-type]
    "distilbert-base": replace(BERT_BASE, layers=6, segments=0, pooler="relu"),
    "albert-base": ModelConfig(
        vocabulary_size=30000,
        embedding_width=128,
        shared_block=True,
        activation="gelu_tanh",
        dropout=0.0,
        attention_dropout=0.0,
    ),
    "t5-tiny": replace(t5(2, 128, 384, 2), vocabulary_size=4096, dropout=0.0, attention_dropout=0.0),
    "t5-small": t5(6, 512, 2048, 8),
    "t5-base": t5(12, 768, 3072, 12),
    "t5-large": t5(24, 1024, 4096, 16),
    "t5-3b": t5(24, 1024, 16384, 32, head_width=128),
    "t5-11b": t5(24, 1024, 65536, 128, head_width=128),
    "t5-1.1-small": t5_1_1(8, 512, 1024, 6),
    "t5-1.1-base": t5_1_1(12, 768, 2048, 12),
    "t5-1.1-large": t5_1_1(24, 1024, 2816, 16),
    "t5-1.1-3b": t5_1_1(24, 2048, 5120, 32),
    "t5-1.1-11b": t5_1_1(24, 4096, 10240, 64),
    "llama-tiny": replace(llama_2(3, 128, 256, 4, 2), vocabulary_size=4096, tied_output=True, initializer="fan_in"),
    # The shape of SmolLM2-135M.
    "llama-135m": replace(
        llama_2(30, 576, 1536, 9, 3), vocabulary_size=49152, max_length=8192, rotary_base=100000.0, tied_output=True
    ),
    "llama-2-7b": llama_2(32, 4096, 11008, 32, 32),
    "llama-2-13b": llama_2(40, 5120, 13824, 40, 40),
    "llama-2-70b": llama_2(80, 8192, 28672, 64, 8),
    "llama-3-8b": llama_3(32, 4096, 14336, 32),
    "llama-3-70b": llama_3(80, 8192, 28672, 64),
    "llama-3.1-8b": llama_3_1(32, 4096, 14336, 32),
    "llama-3.1-70b": llama_3_1(80, 8192, 28672, 64),
    "llama-3.1-405b": llama_3_1(126, 16384, 53248, 128),
}


def preset(name: str) -> ModelConfig:
    if name not in PRESETS:
        raise unknown("model preset", name, PRESETS)
    return PRESETS[name]
