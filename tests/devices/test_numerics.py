"""What a GPU computes in its own way, against the plain computation on the CPU. `make gpu-check` runs these there."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import special

import isoflop
from isoflop.data.examples import Packed
from isoflop.data.tokenizer import load_tokenizer
from isoflop.decoding import batches
from isoflop.hub.network import WithHeads
from isoflop.models.presets import preset
from isoflop.objectives.mlm import MaskedLM
from isoflop.pretrained import Model
from isoflop.training.devices import Execution, choose_kernels
from isoflop.training.flops import placeholder_tokens
from isoflop.training.optimizers import OptimizerConfig
from isoflop.training.step import Clock
from isoflop.training.trainer import Trainer

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

LENGTH = 64  # the shortest that fused attention takes
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{index}" for index in range(5, 128))]


def small(name):
    """Wide enough for a GPU to use its tensor cores."""
    return replace(preset(name), vocabulary_size=len(WORDS), layers=1, feed_forward_width=128)


def random_parameters(config, *heads):
    generator = np.random.default_rng(0)
    return jax.tree.map_with_path(
        lambda path, leaf: generator.normal(path[-1].key == "scale", 0.12, leaf.shape).astype(np.float32),
        WithHeads(config, heads).shapes(),
    )


def on_cpu(function, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(function)(*arguments))


def distance(got, expected):
    return np.linalg.norm(np.asarray(got, np.float32) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["modern-tiny", "llama-tiny"], ids=["both ways", "causal with shared keys"])
def test_fast_attention_is_the_reference_with_padding_and_gradients(name):
    plain, generator, device = small(name), np.random.default_rng(1), jax.devices()[0]
    fast = replace(plain, kernels=choose_kernels(plain, device, Execution(precision="bf16")))
    tokens, mask = generator.integers(5, len(WORDS), (4, LENGTH)), np.arange(LENGTH) < [[LENGTH], [37], [8], [1]]
    direction, parameters = generator.normal(size=(4, LENGTH, plain.width)), random_parameters(plain)

    def gradients_and_states(config):
        def loss(parameters):
            states = WithHeads(config, ()).apply({"params": parameters}, tokens, mask)["backbone"] * mask[..., None]
            return (states * direction).sum(), states

        return jax.grad(loss, has_aux=True)

    program = jax.jit(gradients_and_states(fast))
    assert ("cudnn" in program.lower(parameters).as_text()) == (device.platform == "gpu")
    errors = jax.tree.map(distance, program(parameters), on_cpu(gradients_and_states(plain), parameters))
    assert all(error < 0.04 for error in jax.tree.leaves(errors)), errors


def test_a_bf16_run_tracks_the_float32_loss_curve_and_repeats_exactly():
    model, generator = small("modern-tiny"), np.random.default_rng(0)
    # Each row counts upwards, so a masked word follows from its neighbours.
    rows = 5 + (generator.integers(0, 100, (60, 8, 1)) + np.arange(LENGTH, dtype=np.int32)) % 100
    batch = Packed(LENGTH).placeholder(8)
    batch["mask"][:] = batch["content"][:] = True

    def losses(precision):
        execution = Execution(precision=precision, devices=1)
        trainer = Trainer(model, MaskedLM(), OptimizerConfig(), placeholder_tokens(model), 8, LENGTH, execution)
        state = trainer.initial_state(0)
        for step, tokens in enumerate(rows.astype(np.int32)):
            state, ratios = trainer.step(state, batch | {"tokens": tokens}, Clock(0, step, 3e-3))
            yield float(ratios["loss"][0])

    exact, rounded = list(losses("float32")), list(losses("bf16"))
    assert exact[-1] < exact[0] - 0.5
    assert rounded != exact
    np.testing.assert_allclose(rounded[:15], exact[:15], atol=0.01)
    np.testing.assert_allclose(rounded, exact, rtol=0.05)  # differences grow once the loss falls steeply
    assert list(losses("bf16")) == rounded


@pytest.fixture
def build(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))

    def build(name, *heads, labels=()):
        config = small(name)
        tokenizer = load_tokenizer(tmp_path / "vocab.txt").framed_for(config.architecture)
        return Model(config, random_parameters(config, *heads), tokenizer, labels)

    return build


def plain_outputs(model, ids, *heads):
    network, tokens = WithHeads(model.config, heads), np.array([ids])
    return on_cpu(network.apply, {"params": model.parameters}, tokens, tokens >= 0)


# TensorFloat-32, which a GPU uses for float32 unless told otherwise, is off by about 1e-3.
def test_hidden_states_and_predictions_are_true_float32(build):
    model, text = build("modern-tiny", "pooler", "classifier", labels=("no", "yes")), " ".join(WORDS[5:60])
    ids, headless = model.tokenizer.encode_inputs([text])[0].ids, {"backbone": model.parameters["backbone"]}
    expected = plain_outputs(replace(model, parameters=headless), ids)["backbone"][0]
    assert distance(isoflop.hidden_states(model, [text])[0], expected) < 1e-5
    expected = special.softmax(plain_outputs(model, ids, "classifier")["classifier"].ravel())
    for prediction in isoflop.predict(model, [text] * 16):
        np.testing.assert_allclose(list(prediction["probabilities"].values()), expected, rtol=1e-5)


def test_decoding_is_true_float32(build):
    model, prompt = build("llama-tiny", "vocabulary_head"), list(range(5, 40))
    for ids, score in batches.decode(model, [prompt], batches.Decoding(beams=4, max_new_tokens=8))[0]:
        outputs = plain_outputs(model, [*prompt, *ids, *[0] * (8 - len(ids))], "vocabulary_head")
        logits = outputs["vocabulary_head"][0, len(prompt) - 1 :]
        assert score == pytest.approx(special.log_softmax(logits, -1)[np.arange(len(ids)), ids].mean(), abs=1e-5)
