"""T5's span corruption (Raffel et al. 2020).

text     a b c d e f g
inputs   a b <0> e f <1> </s>
targets  <0> c d <1> g </s>
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from isoflop.data.examples import Packed
from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.backbones import EncoderDecoder
from isoflop.models.config import ModelConfig
from isoflop.models.heads import VocabularyHead
from isoflop.models.layers import gather
from isoflop.models.noise import Noise
from isoflop.objectives.base import Batch, Objective, Output, Weights, classified
from isoflop.settings import require, require_positive, require_share


@dataclass(frozen=True)
class SpanCorruption(Objective):
    architectures = ("encoder_decoder",)

    mask_rate: float = 0.15
    mean_span: float = 3.0  # in tokens

    def __post_init__(self) -> None:
        require_positive(self, "mask_rate")
        require_share(self, "mask_rate")
        require(self.mean_span >= 1, f"mean_span must be 1 or more, not {self.mean_span}.")

    def check(self, model: ModelConfig, special: SpecialTokens) -> None:
        super().check(model, special)
        require(special.sentinels, f"{type(self).__name__} needs a tokenizer that has sentinels, such as <extra_id_0>.")

    def examples(self, length: int) -> Packed:
        """The longest window that shrinks to `length` tokens for the encoder."""

        def input_length(window: int) -> int:
            kept, _, spans = self._counts(window)
            return kept + spans + 1

        window = length - 1
        while input_length(window + 1) <= length:
            window += 1
        kept, _, spans = self._counts(window)
        require(
            spans <= kept,
            f"A length of {length} leaves no text between the spans. Raise length or mean_span, or lower mask_rate.",
        )
        return Packed(window, framed=False)

    def prepare(self, batch: Batch, special: SpecialTokens, noise: Noise) -> tuple[Batch, Weights]:
        """Gives the encoder's `tokens` [batch, length], and `decoder_tokens` and `targets` [batch, target length]."""
        text = batch["tokens"]
        kept, hidden, spans = self._counts(text.shape[1])
        require(
            spans <= len(special.sentinels),
            f"{type(self).__name__} needs {spans} sentinels at this length, and the tokenizer has "
            f"{len(special.sentinels)}. Lower length or mask_rate, or raise mean_span.",
        )
        # Kept and hidden runs take turns, so the odd ones are hidden.
        lengths = [_partition(kept, spans, noise.fold("kept")), _partition(hidden, spans, noise.fold("hidden"))]
        ends = jnp.stack(lengths, axis=-1).reshape(len(text), -1).cumsum(1)
        runs = jnp.sum(ends[:, None] <= jnp.arange(text.shape[1])[:, None], axis=-1)
        continues = runs == jnp.roll(runs, 1, axis=1)
        sentinels = jnp.array(special.sentinels[:spans], text.dtype)[runs // 2]

        def collapse(removed: jax.Array, left: int) -> jax.Array:
            """The text with one sentinel for each removed run, and the end token."""
            order = jnp.argsort(removed & continues, axis=1, stable=True)[:, : left + spans]
            shown = gather(jnp.where(removed, sentinels, text), order)
            return jnp.pad(shown, ((0, 0), (0, 1)), constant_values=special.end)

        tokens, targets = collapse(runs % 2 == 1, kept), collapse(runs % 2 == 0, hidden)
        decoder_tokens = jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=special.pad)
        used = jnp.ones(targets.shape, bool)
        return {"tokens": tokens, "decoder_tokens": decoder_tokens, "targets": targets, "used": used}, {"lm": used}

    def forward(self, model: ModelConfig, batch: Batch, noise: Noise | None) -> Output:
        backbone = EncoderDecoder(model, name="backbone")
        hidden = backbone(batch["tokens"], jnp.ones(batch["tokens"].shape, bool), batch["decoder_tokens"], noise)
        logits = VocabularyHead(model, name="vocabulary_head")(hidden, backbone.embeddings.words)
        return classified("lm", logits, batch["targets"], batch["used"])

    def _counts(self, window: int) -> tuple[int, int, int]:
        """Kept tokens, hidden tokens and spans. They are the same in every example, so shapes are static."""
        hidden = max(1, round(window * self.mask_rate))
        return window - hidden, hidden, max(1, round(hidden / self.mean_span))


def _partition(total: int, parts: int, noise: Noise) -> jax.Array:
    """int [batch, parts]: lengths above 0 that add up to `total`, every such list being equally likely."""
    cuts = jnp.sort(jnp.argsort(noise.uniform(total - 1), axis=1)[:, : parts - 1] + 1, axis=1)
    return jnp.diff(cuts, axis=1, prepend=0, append=total)
