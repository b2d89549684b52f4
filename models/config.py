"""The shape of a model. Families are values of this one dataclass (see presets.py)."""

from dataclasses import dataclass, field
from typing import Literal

from isoflop.settings import UNSTORED, require, require_positive, require_share

Architecture = Literal["encoder", "decoder", "encoder_decoder"]
Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]


@dataclass(frozen=True)
class Kernels:
    """How a model is computed. The defaults are the plain computation, which is the one that is priced."""

    dtype: Literal["float32", "bfloat16"] = "float32"  # of matrix products; weights and the residual stay float32
    backend: Literal["reference", "cpu", "gpu", "tpu"] = "reference"
    unroll: bool = False  # a copy of the block per layer: quicker to run on a CPU, slower to compile
    remat: bool = False  # the backward pass computes each block again, in place of keeping its activations
    shortcuts: bool = False  # skip the work whose result nothing reads


@dataclass(frozen=True)
class RotaryScaling:
    """Llama 3.1's stretch of the slow rotary frequencies."""

    factor: float = 8.0
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0
    original_length: int = 8192


@dataclass(frozen=True)
class ModelConfig:
    """The defaults are BERT-base's."""

    architecture: Architecture = "encoder"
    vocabulary_size: int = 30522
    max_length: int = 512
    layers: int = 12
    decoder_layers: int | None = None  # of an encoder-decoder; None is `layers`
    width: int = 768
    feed_forward_width: int = 3072
    heads: int = 12
    key_value_heads: int | None = None  # None is `heads`
    head_width: int | None = None  # None is `width / heads`
    shared_block: bool = False  # every layer has the same weights

    embedding_width: int | None = None  # None is `width`
    embedding_norm: bool = True
    segments: int = 2  # rows of the segment table; 0 for none

    positions: Literal["learned", "rotary", "relative"] = "learned"
    position_offset: int = 0  # rows of the learned table before the first position's
    rotary_base: float = 10000.0
    rotary_scaling: RotaryScaling | None = None
    relative_buckets: int = 32
    relative_distance: int = 128
    global_every: int = 1  # layers between these attend only `local_reach` positions to each side
    local_reach: int = 64
    local_rotary_base: float = 10000.0

    norm: Literal["layer", "rms"] = "layer"
    norm_first: bool = False
    norm_epsilon: float = 1e-12
    bias: bool = True
    activation: Activation = "gelu"
    gated: bool = False
    scale_attention: bool = True  # by 1 / sqrt(head width)

    dropout: float = 0.1
    attention_dropout: float = 0.1
    extra_dropout: bool = False  # also inside the feed-forward layer and after the last norm

    tied_output: bool = True
    scale_output: bool = False  # by 1 / sqrt(width), before the vocabulary's logits
    pooler: Literal["tanh", "relu", "gelu", "transform"] = "tanh"  # the layer under a sentence's classifier
    pooling: Literal["first", "mean"] = "first"
    initializer: Literal["fixed", "fan_in"] = "fixed"  # a spread of 0.02, or of 1 / sqrt(inputs)

    kernels: Kernels = field(default=Kernels(), metadata=UNSTORED)

    def __post_init__(self) -> None:
        require_positive(self, "vocabulary_size", "max_length", "layers", "decoder_layers", "width", "heads")
        require_positive(self, "feed_forward_width", "key_value_heads", "head_width", "embedding_width", "global_every")
        require_share(self, "dropout", "attention_dropout")
        require(
            self.head_width or self.width % self.heads == 0,
            f"A width of {self.width} does not divide into {self.heads} heads. Change model.width or model.heads.",
        )
        require(
            self.heads % self.key_heads == 0,
            f"{self.heads} heads do not divide over {self.key_heads} key-value heads. Change model.key_value_heads.",
        )
        require(
            self.positions != "rotary" or self.width_per_head % 2 == 0,
            f"Rotary positions need an even head width, not {self.width_per_head}. Change model.width or model.heads.",
        )

    @property
    def width_per_head(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def key_heads(self) -> int:
        return self.key_value_heads or self.heads

    @property
    def table_width(self) -> int:
        return self.embedding_width or self.width
