"""The fine-tuning objectives compute what the exported heads do, and those of isoflop 0.1.0 still run."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from isoflop.hub.network import WithHeads
from isoflop.inference import hidden_states
from isoflop.objectives.base import Network
from isoflop.objectives.finetuning import Classification, Similarity, Tagging, head_of


def predict(model, texts, length):
    objective, special = head_of(model), model.tokenizer.special
    batch = objective.examples(length).placeholder(len(texts))
    batch["tokens"][:] = special.pad
    for row, text in enumerate(model.tokenizer.framed_for(model.config.architecture).encode_inputs(texts)):
        batch["tokens"][row, : len(text.ids)], batch["mask"][row, : len(text.ids)] = text.ids, True
    batch, _ = objective.prepare(batch, special, None)
    network = Network(objective, model.config)
    run = jax.jit(lambda weights, batch: network.apply({"params": weights}, batch, None).predictions)
    return batch, run(model.parameters, batch)


@pytest.mark.parametrize("name", ["llama-tiny", "t5-tiny"])
def test_the_objective_is_the_exported_head_whatever_the_padding(name, small_model, texts):
    model = small_model(name, ["classifier"], labels=())
    assert head_of(model) == Similarity()
    batch, values = predict(model, texts[:3], 64)
    network = WithHeads(model.config, ("classifier",), 1, model.tokenizer.special.pad)
    used = np.s_[:, : batch["mask"].sum(1).max()]
    expected = jax.jit(network.apply)({"params": model.parameters}, batch["tokens"][used], batch["mask"][used])
    np.testing.assert_allclose(values, expected["classifier"][:, 0], atol=1e-5)


@pytest.mark.parametrize("name", ["llama-tiny", "t5-tiny"])
def test_a_mean_pooled_classifier_predicts_as_it_did(name, small_model, texts):
    model, generator = small_model(name, ["tagger"], labels=()), np.random.default_rng(0)
    dense, output = generator.normal(0, 0.3, (16, 16)), generator.normal(0, 0.3, (16, 1))
    head = {"pooler": {"dense": {"kernel": dense}}, "classifier": {"output": {"kernel": output, "bias": np.ones(1)}}}
    model = replace(model, parameters={"backbone": model.parameters["backbone"], **head})
    means = np.stack([hidden.mean(0) for hidden in hidden_states(model, texts[1:3])])
    np.testing.assert_allclose(predict(model, texts[1:3], 64)[1], np.tanh(means @ dense) @ output[:, 0] + 1, atol=1e-5)
    assert head_of(model).record(model.config) == {}


def test_only_runs_with_a_new_head_get_a_new_record(small_model):
    encoder, decoder = small_model("modern-micro", ["classifier"]), small_model("llama-tiny", ["tagger"])
    assert (head_of(encoder), head_of(decoder)) == (Classification(3), Tagging(3))
    assert Classification(3).record(encoder.config) == Tagging(3).record(decoder.config) == {}
    assert Classification(3).record(decoder.config) and Similarity().record(decoder.config)
    assert head_of(replace(encoder, parameters={"backbone": {}, "span_head": {}})) is None
