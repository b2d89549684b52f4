from dataclasses import replace

import jax
import numpy as np
import pytest

from isoflop.data.tokenizer import load_tokenizer
from isoflop.errors import UserError
from isoflop.hub.network import WithHeads
from isoflop.inference import fill_mask, hidden_states, replaced_tokens
from isoflop.models.config import Kernels
from isoflop.models.presets import preset
from isoflop.pretrained import Model

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "<blank>", "the", "cat", "sat", "on", "mat", "##s"]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    (folder / "tokenizer_config.json").write_text('{"mask_token": "<blank>"}')

    def build(name, *heads):
        config = replace(preset(name), vocabulary_size=16, max_length=24, layers=1, width=16, feed_forward_width=16)
        generator = np.random.default_rng(0)
        shapes = WithHeads(config, heads).shapes()
        parameters = jax.tree.map(lambda leaf: generator.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)
        return Model(config, parameters, load_tokenizer(folder))

    return build


@pytest.fixture(scope="module")
def model(build):
    return build("modern-tiny", "vocabulary_head", "discriminator_head")


def unpadded(model, text):
    tokens = np.array([model.tokenizer.encode_inputs([text])[0].ids])
    network = WithHeads(model.config, tuple(model.parameters))
    return jax.device_get(jax.jit(network.apply)({"params": model.parameters}, tokens, tokens >= 0))


def test_hidden_states_keep_their_order_and_are_float32_without_padding(model):
    texts = ["the cat", "the cat sat on the mat " * 3, "", "mats"]
    fast = replace(model, config=replace(model.config, kernels=Kernels(dtype="bfloat16")))
    states = hidden_states(fast, texts)
    assert [each.shape for each in states] == [(4, 16), (20, 16), (2, 16), (4, 16)]
    for number in (1, 3):
        np.testing.assert_allclose(states[number], unpadded(model, texts[number])["backbone"][0], atol=1e-5)
    assert hidden_states(model, []) == []


@pytest.mark.parametrize("name", ["t5-tiny", "llama-tiny"])
def test_hidden_states_of_other_architectures(name, build):
    [states] = hidden_states(build(name), ["the cat"])
    assert states.shape == (3, 16) and np.isfinite(states).all()


def test_fill_mask(model):
    masks = fill_mask(model, "the [MASK] sat on <blank>", top=100)
    logits = unpadded(model, "the <blank> sat on <blank>")["vocabulary_head"][0, [2, 5]]
    for candidates, expected in zip(masks, np.asarray(jax.nn.softmax(logits)), strict=True):
        order = np.argsort(-expected[: len(WORDS)])
        assert [each.token for each in candidates] == [WORDS[index] for index in order]
        assert [each.probability for each in candidates] == pytest.approx(expected[order], abs=1e-5)


def test_replaced_tokens(model):
    verdicts = replaced_tokens(model, "the cats")
    expected = np.asarray(jax.nn.sigmoid(unpadded(model, "the cats")["discriminator_head"]))[0, 1:-1]
    assert [each.token for each in verdicts] == ["the", "cat", "##s"]
    assert [each.probability for each in verdicts] == pytest.approx(expected, abs=1e-5)


def test_mistakes(model):
    bare = replace(model, parameters={"backbone": model.parameters["backbone"]})
    for message, call in {
        "no masked-language-model head": lambda: fill_mask(bare, "the [MASK]"),
        "no discriminator head": lambda: replaced_tokens(bare, "the cat"),
        "no mask to fill": lambda: fill_mask(model, "the cat"),
        "top must be above 0": lambda: fill_mask(model, "the [MASK]", top=0),
        "Text 2 has 32 tokens, and the model reads 24": lambda: hidden_states(model, ["the", "cat " * 30]),
        "list of texts": lambda: hidden_states(model, "the cat"),
    }.items():
        with pytest.raises(UserError, match=message):
            call()
