import jax
import numpy as np
import pytest

from isoflop.models.backbones import Decoder
from isoflop.models.config import Kernels, ModelConfig
from isoflop.models.noise import Noise
from isoflop.training.flops import count_products


@pytest.mark.parametrize("positions", ["rotary", "relative"])
def test_bands_of_causal_attention_do_less_and_change_only_rounding(positions):
    tokens = np.random.default_rng(0).integers(0, 50, (2, 150))
    inputs = (tokens, np.arange(150) < [[150], [97]], Noise.of(0, 0, np.arange(2)))
    shape = {"vocabulary_size": 50, "layers": 1, "width": 16, "feed_forward_width": 16, "heads": 2, "segments": 0}
    shape |= {"key_value_heads": 1, "positions": positions, "initializer": "fan_in"}
    plain, banded = (Decoder(ModelConfig(**shape, kernels=Kernels(shortcuts=fast))) for fast in (False, True))
    weights = jax.jit(plain.init)(jax.random.key(0), *inputs)
    expected, got = (jax.jit(model.apply)(weights, *inputs) for model in (plain, banded))
    np.testing.assert_allclose(got, expected, atol=1e-5)
    whole, less = (count_products(jax.make_jaxpr(model.apply)(weights, *inputs).jaxpr) for model in (plain, banded))
    assert less < 0.8 * whole
