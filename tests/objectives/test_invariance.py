"""What must not change a loss or its gradient. Dropout is on throughout."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from isoflop.models.config import Kernels
from isoflop.objectives.causal_lm import CausalLM
from isoflop.objectives.mlm import MaskedLM
from isoflop.objectives.rtd import ReplacedTokenDetection
from isoflop.objectives.span_corruption import SpanCorruption

FAST = Kernels(backend="cpu", unroll=True, shortcuts=True)
DROPOUT = {"dropout": 0.1, "attention_dropout": 0.1}


def assert_same(actual, expected):
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-3, atol=2e-5), actual, expected)


def test_padding_changes_nothing(trial, tiny):
    objective = ReplacedTokenDetection(whole_words=True)
    short = trial(objective, tiny(), dropout=True)
    batch = {name: np.pad(part, ((0, 0), (0, 11))) for name, part in short.raw.items() if part.ndim == 2}
    batch["tokens"][~batch["mask"]] = 9
    assert_same(trial(objective, tiny(), batch, dropout=True).gradients(), short.gradients())


@pytest.mark.parametrize(
    ("objective", "name", "changes"),
    [
        (MaskedLM(), "bert-small", {"embedding_width": 8}),
        (MaskedLM(), "albert-base", {"embedding_width": 8}),
        (MaskedLM(), "modern-tiny", {"global_every": 2, "local_reach": 3, "local_rotary_base": 50.0}),
        (CausalLM(), "llama-tiny", {"key_value_heads": 1}),
        (SpanCorruption(), "t5-tiny", {"layers": 1, "decoder_layers": 2}),
    ],
)
def test_fast_kernels_equal_the_plain_computation(trial, tiny, objective, name, changes):
    model = tiny(name, **{"layers": 2} | DROPOUT | changes)
    plain, fast = (trial(objective, config, dropout=True) for config in (model, replace(model, kernels=FAST)))
    assert_same(fast.gradients(), plain.gradients())


def test_bfloat16_products_stay_close_to_float32(trial, tiny):
    def flat_gradient(kernels):
        gradients = trial(MaskedLM(), tiny(kernels=kernels), dropout=True).gradients()[1]
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradients)])

    plain, rounded = flat_gradient(Kernels()), flat_gradient(replace(FAST, dtype="bfloat16"))
    assert rounded.dtype == np.float32
    assert 0 < np.linalg.norm(rounded - plain) < 0.05 * np.linalg.norm(plain)
