from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import erf, softmax

from isoflop.errors import UserError
from isoflop.models.backbones import Decoder, Encoder, EncoderDecoder
from isoflop.models.config import ModelConfig
from isoflop.models.noise import Noise
from isoflop.models.presets import preset

TOKENS = np.random.default_rng(0).integers(1, 30, (2, 12))
MASK = np.arange(12) < np.array([[12], [8]])
NOISE = Noise.of(0, 0, np.arange(2))


def tiny(name, **changes):
    shape = {"vocabulary_size": 30, "layers": 2, "width": 16, "feed_forward_width": 24, "heads": 2, "head_width": None}
    return replace(preset(name), **shape | {"dropout": 0.1, "attention_dropout": 0.1} | changes)


def build(module, *inputs):
    """The module as a function, and its random weights."""
    generator = np.random.default_rng(0)
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    variables = jax.tree.map(lambda leaf: generator.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)
    compiled = jax.jit(module.apply, compiler_options={"xla_backend_optimization_level": 0})
    return partial(compiled, variables), variables["params"]


def affected(run, position):
    """The positions of the second example whose output changes with the token at `position`."""
    changed = TOKENS.copy()
    changed[1, position] = 0
    differs = np.any(np.asarray(run(changed)) != np.asarray(run(TOKENS)), axis=-1)
    assert not differs[0].any()
    return np.flatnonzero(differs[1]).tolist()


def test_the_encoder_is_bert():
    run, weights = build(Encoder(tiny("bert-base")), TOKENS, MASK)

    def norm(values, weights):
        centred = values - values.mean(-1, keepdims=True)
        return centred / centred.std(-1, keepdims=True) * weights["scale"] + weights["bias"]

    def dense(values, weights):
        return values @ weights["kernel"] + weights["bias"]

    tables, segments = weights["embeddings"], TOKENS % 2
    hidden = norm(tables["words"][TOKENS] + tables["positions"][:12] + tables["segments"][segments], tables["norm"])
    for layer in range(2):
        block = jax.tree.map(lambda stacked, layer=layer: stacked[layer], weights["encoder"]["blocks"])
        attention, feed_forward = block["attention"], block["feed_forward"]
        query, key, value = (dense(hidden, attention[name]).reshape(2, 12, 2, 8) for name in ("query", "key", "value"))
        scores = np.where(MASK[:, None, None], np.einsum("bqhw,bkhw->bhqk", query, key) / 8**0.5, -np.inf)
        attended = np.einsum("bhqk,bkhw->bqhw", softmax(scores, -1), value).reshape(2, 12, 16)
        hidden = norm(hidden + dense(attended, attention["output"]), block["attention_norm"])
        inner = dense(hidden, feed_forward["up"])
        inner *= (1 + erf(inner / 2**0.5)) / 2
        hidden = norm(hidden + dense(inner, feed_forward["down"]), block["feed_forward_norm"])
    np.testing.assert_allclose(run(TOKENS, MASK, segments), hidden, atol=1e-5)
    assert not np.allclose(run(TOKENS, MASK, segments, NOISE), hidden, atol=1e-2)


def test_the_encoder_sees_both_ways_but_not_padding():
    run, _ = build(Encoder(tiny("modern-tiny")), TOKENS, MASK)
    assert affected(lambda tokens: run(tokens, MASK, None, NOISE), 5) == list(range(12))
    assert affected(lambda tokens: run(tokens, MASK, None, NOISE), 9) == [9]


def test_local_layers_see_only_their_reach():
    run, weights = build(Encoder(tiny("modern-tiny", global_every=2, local_reach=2)), TOKENS, MASK)
    weights["encoder"]["blocks"]["attention"]["output"]["kernel"][0] = 0  # silences the first layer, which is global
    assert affected(lambda tokens: run(tokens, MASK)[:, :8], 4) == [2, 3, 4, 5, 6]


def test_the_decoder_is_causal():
    run, _ = build(Decoder(tiny("llama-tiny", key_value_heads=1)), TOKENS, MASK)
    assert affected(lambda tokens: run(tokens, MASK, NOISE), 5) == list(range(5, 12))


def test_left_padding_changes_nothing_with_rotary_positions():
    run, _ = build(Decoder(tiny("llama-tiny")), TOKENS, MASK)
    shifted = run(np.roll(TOKENS, 4, axis=1), np.roll(MASK, 4, axis=1))
    np.testing.assert_allclose(shifted[1, 4:], run(TOKENS, MASK)[1, :8], atol=1e-5)


def test_the_encoder_decoder_is_causal_and_reads_all_of_its_input_but_padding():
    run, _ = build(EncoderDecoder(tiny("t5-tiny")), TOKENS, MASK, TOKENS)
    assert affected(lambda targets: run(TOKENS, MASK, targets, NOISE), 5) == list(range(5, 12))
    assert affected(lambda inputs: run(inputs, MASK, TOKENS, NOISE), 7) == list(range(12))
    assert affected(lambda inputs: run(inputs, MASK, TOKENS, NOISE), 8) == []


def test_layers_start_with_different_weights():
    module = Encoder(tiny("bert-base", width=64))

    @jax.jit
    def queries():
        return module.init(jax.random.key(0), TOKENS, MASK)["params"]["encoder"]["blocks"]["attention"]["query"]

    first, second = np.asarray(queries()["kernel"]).reshape(2, -1)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06
    assert first.std() == pytest.approx(0.02 * 0.88, rel=0.05)  # a normal cut at two deviations, as BERT's is


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"heads": 7}, "does not divide into 7 heads"),
        ({"key_value_heads": 5}, "5 key-value heads"),
        ({"positions": "rotary", "head_width": 7}, "even head width"),
        ({"layers": 0}, "layers must be above 0"),
    ],
)
def test_impossible_shapes_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        ModelConfig(**changes)
