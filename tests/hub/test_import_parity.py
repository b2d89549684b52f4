"""Small random models that Transformers made: their logits, and the objectives' losses and gradients on them."""

import re
import shlex
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from isoflop.errors import UserError
from isoflop.hub.choice import choose_class
from isoflop.hub.reading import read_model
from isoflop.hub.tensors import to_tensors
from isoflop.models.noise import Noise
from isoflop.objectives.base import Network
from isoflop.objectives.causal_lm import CausalLM
from isoflop.objectives.mlm import MaskedLM
from isoflop.objectives.span_corruption import SpanCorruption

pytestmark = pytest.mark.peer

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
T5_SIZES = {"d_model": 16, "d_ff": 24, "d_kv": 6, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
LLAMA_3_1 = {"rope_type": "llama3", "rope_theta": 500000.0, "original_max_position_embeddings": 16}
LLAMA_3_1 |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SETTINGS = {
    "BertForMaskedLM": SIZES,
    "ElectraForMaskedLM": SIZES | {"embedding_size": 8},
    "ElectraForPreTraining": SIZES | {"embedding_size": 8},
    "ModernBertForMaskedLM": SIZES | {"local_attention": 8, "pad_token_id": 0},
    "T5ForConditionalGeneration": T5_SIZES,
    "MT5ForConditionalGeneration": T5_SIZES,
    "LlamaForCausalLM": SIZES | {"num_key_value_heads": 2, "head_dim": 8, "rope_parameters": LLAMA_3_1},
}


@pytest.fixture
def saved_peer(tokenizer, tmp_path):
    """A Transformers model, which is also saved in `tmp_path`, in shards."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    def build(name):
        torch.manual_seed(0)
        kind = getattr(transformers, name)
        peer = kind(kind.config_class(vocab_size=160, **SETTINGS[name])).eval()
        if name.startswith("MT5"):  # as in the published weights, whatever the config says
            peer.lm_head.weight = torch.nn.Parameter(peer.lm_head.weight.clone())
        with torch.no_grad():
            for parameter in peer.parameters():
                parameter += 0.2 * torch.randn_like(parameter)
        peer.save_pretrained(tmp_path, max_shard_size="20KB")
        tokenizer.save(tmp_path)
        return peer

    return build


@pytest.fixture(scope="module")
def batch(tokenizer, texts):
    rows = [encoded.ids for encoded in tokenizer.encode_inputs(texts[:3], texts[3:6])]
    mask = np.arange(max(map(len, rows))) < np.array([[len(row)] for row in rows])
    tokens = np.full(mask.shape, tokenizer.special.pad)
    tokens[mask] = np.concatenate(rows)
    ordinary = ~np.isin(tokens, tokenizer.special.all)
    return {"tokens": tokens, "mask": mask, "segments": np.zeros_like(tokens), "content": ordinary}


@pytest.mark.parametrize(
    "name", ["ElectraForMaskedLM", "ElectraForPreTraining", "MT5ForConditionalGeneration", "LlamaForCausalLM"]
)
def test_logits(name, saved_peer, batch, logit_error, tmp_path):
    peer = saved_peer(name)
    inputs = {"input_ids": batch["tokens"], "attention_mask": batch["mask"]}
    assert logit_error(read_model(tmp_path), peer, inputs) < 1e-5


def peer_inputs(objective, batch, prepared):
    if isinstance(objective, SpanCorruption):
        return {"input_ids": prepared["tokens"], "labels": prepared["targets"]}
    tokens, scored = batch["tokens"], batch["mask"]
    if isinstance(objective, MaskedLM):
        tokens, scored = prepared["masked"], np.zeros_like(scored)
        scored[np.nonzero(prepared["used"])[0], prepared["positions"][prepared["used"]]] = True
    return {"input_ids": tokens, "attention_mask": batch["mask"], "labels": np.where(scored, batch["tokens"], -100)}


@pytest.mark.parametrize(
    ("name", "objective"),
    [
        ("BertForMaskedLM", MaskedLM()),
        ("ModernBertForMaskedLM", MaskedLM()),
        ("T5ForConditionalGeneration", SpanCorruption()),
        ("LlamaForCausalLM", CausalLM()),
    ],
)
def test_loss_and_gradients(name, objective, saved_peer, batch, tmp_path):
    torch, peer = pytest.importorskip("torch"), saved_peer(name)
    model = read_model(tmp_path)

    def loss(parameters, batch):
        prepared, weights = objective.prepare(batch, model.tokenizer.special, Noise.of(0, 0, jnp.arange(3)))
        losses = Network(objective, model.config).apply({"params": parameters}, prepared, None).losses
        return sum(jnp.sum(losses[term] * weights[term]) / weights[term].sum() for term in losses), prepared

    (ours, prepared), gradients = jax.device_get(
        jax.jit(jax.value_and_grad(loss, has_aux=True))(model.parameters, batch)
    )
    inputs = peer_inputs(objective, batch, prepared)
    theirs = peer(**{key: torch.tensor(value).long() for key, value in inputs.items()}).loss
    theirs.backward()
    assert ours == pytest.approx(theirs.item(), rel=1e-5)

    choice = choose_class(model)
    gradients = to_tensors(choice.family.table(model.config) | choice.model_class.table, gradients)
    assert len(gradients) == len(list(peer.parameters()))
    scale = max(abs(gradient).max() for gradient in gradients.values())
    for tensor, gradient in gradients.items():
        np.testing.assert_allclose(gradient, peer.get_parameter(tensor).grad, atol=1e-5 * scale, err_msg=tensor)


def test_the_printed_command_converts_a_pickle(saved_peer, tmp_path, monkeypatch):
    pytest.importorskip("torch").save(saved_peer("BertForMaskedLM").state_dict(), tmp_path / "pytorch_model.bin")
    for file in tmp_path.glob("*safetensors*"):
        file.unlink()
    with pytest.raises(UserError) as refusal:
        read_model(tmp_path)
    _, _, program, *arguments = shlex.split(re.search("python -c .*", str(refusal.value))[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["-c", *arguments])
    exec(program, {})  # not in a process of its own, which would spend ten seconds on imports
    assert "vocabulary_head" in read_model("converted").parameters
