"""The forms that checkpoints come in, and those that are refused."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from isoflop.errors import UserError
from isoflop.hub.network import WithHeads
from isoflop.hub.reading import read_model
from isoflop.hub.writing import export

QUERY = "bert.encoder.layer.1.attention.self.query.weight"
WORDS = "bert.embeddings.word_embeddings.weight"


@pytest.fixture(scope="module")
def model(small_model):
    return small_model("bert-base", ["vocabulary_head", "pooler", "pair_head"])


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    return export(model, tmp_path_factory.mktemp("original"))


@pytest.fixture
def tensors(original):
    return load_file(original / "model.safetensors")


@pytest.fixture
def folder_with(original, tmp_path):
    """The export with changes to its config, and with other weights or none."""

    def write(tensors=None, **changes):
        folder = shutil.copytree(original, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
        (folder / "config.json").write_text(json.dumps(json.loads((original / "config.json").read_text()) | changes))
        if tensors:
            save_file(tensors, folder / "model.safetensors")
        return folder

    return write


def assert_equal(actual, expected):
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), actual, expected)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, jnp.bfloat16, jnp.float8_e4m3fn])
def test_shards_of_any_float_type(dtype, model, tensors, folder_with):
    folder = folder_with()
    shards = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name].astype(dtype) for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    expected = jax.tree.map(lambda leaf: leaf.astype(dtype).astype(np.float32), model.parameters)
    assert_equal(read_model(folder).parameters, expected)


@pytest.mark.parametrize("name", ["bert", "electra", "t5"])
def test_flax_weights(name, tokenizer, tmp_path):
    """Random models that Transformers 4.57.1's Flax classes saved, with their logits for the ids 20 to 29."""
    folder = shutil.copytree(Path(__file__).with_name("flax_models") / name, tmp_path / name)
    tokenizer.save(folder)
    model, tokens = read_model(folder), np.arange(20, 30)[None]
    run = jax.jit(WithHeads(model.config, ("vocabulary_head",)).apply)
    outputs = run({"params": model.parameters}, tokens, tokens > 0, tokens if name == "t5" else None)
    np.testing.assert_allclose(outputs["vocabulary_head"], np.load(folder / "logits.npy"), atol=1e-5)


def test_old_names_no_prefix_and_copies(model, tensors, folder_with, caplog):
    tensors |= {"cls.predictions.decoder.weight": tensors[WORDS], "bert.embeddings.position_ids": np.arange(64)}
    old = {
        name.removeprefix("bert.").replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in tensors.items()
    }
    assert_equal(read_model(folder_with(old, architectures=None)).parameters, model.parameters)
    assert not caplog.records


def test_an_output_matrix_of_its_own_is_kept(tensors, folder_with):
    read = read_model(folder_with(tensors | {"cls.predictions.decoder.weight": tensors[WORDS] + 1}))
    assert not read.config.tied_output
    assert_equal(read.parameters["vocabulary_head"]["output"]["kernel"], tensors[WORDS].T + 1)


def test_of_two_unequal_biases_the_output_layer_s_is_kept(model, tensors, folder_with, caplog):
    tensors["cls.predictions.bias"] += 1
    assert_equal(read_model(folder_with(tensors)).parameters, model.parameters)
    assert "cls.predictions.bias differs" in caplog.text


def test_absent_and_foreign_heads_are_reported(tensors, folder_with, caplog):
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("cls.")}
    read = read_model(folder_with(tensors | {"crf.transitions": np.zeros(3)}, architectures=["BertForMaskedLM"]))
    assert set(read.parameters) == {"backbone", "pooler"}
    assert "vocabulary_head" in caplog.text and "crf.transitions" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture is 'gpt2'"),
        ({"model_type": None}, "model_type"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"hidden_act": "mish"}, 'hidden_act="mish"'),
        ({"is_decoder": True}, "is_decoder=true"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "wide"}, "must be a whole number"),
        ({"model_type": "albert", "num_hidden_groups": 3}, "num_hidden_groups=3"),
        ({"model_type": "llama", "rope_scaling": {"type": "yarn"}}, "yarn"),
        ({"model_type": "modernbert", "mlp_bias": True}, "mlp_bias=true"),
        ({"model_type": "modernbert", "layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"vocab_size": 100}, "tokenizer has 150 ids"),
        ({"num_hidden_layers": 3}, r"lack bert\.encoder\.layer\.2"),
        ({"num_hidden_layers": 1}, r"no place for the weights bert\.encoder\.layer\.1"),
        ({"intermediate_size": 32}, r"shape \(24, 16\), where config.json calls for \(32, 16\)"),
    ],
)
def test_refuses_config(changes, message, tensors, folder_with):
    with pytest.raises(UserError, match=message):
        read_model(folder_with(tensors, **changes))


def test_refuses_half_a_head(tensors, folder_with):
    del tensors["cls.seq_relationship.bias"]
    with pytest.raises(UserError, match=r"lack cls\.seq_relationship\.bias"):
        read_model(folder_with(tensors))


def test_refuses_integer_weights(tensors, folder_with):
    with pytest.raises(UserError, match="int8"):
        read_model(folder_with(tensors | {QUERY: tensors[QUERY].astype(np.int8)}))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("pytorch_model.bin", r"python -c .*BertForPreTraining\.from_pretrained"),
        ("model.safetensors", "model.safetensors is missing or damaged"),
        ("flax_model.msgpack", "flax_model.msgpack is missing or damaged"),
        ("model.safetensors.index.json", "index.json is damaged"),
        ("config.json", "config.json is damaged"),
    ],
)
def test_refuses_file(file, message, folder_with):
    folder = folder_with()
    (folder / file).write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match=message):
        read_model(folder)


def test_refuses_a_folder_of_something_else(tmp_path):
    with pytest.raises(UserError, match=r"no config\.json"):
        read_model(tmp_path)


def test_warns_of_a_missing_output_matrix(small_model, tmp_path, caplog):
    file = export(small_model("llama-2-7b", ["vocabulary_head"]), tmp_path / "out") / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if name != "lm_head.weight"}, file)
    assert "vocabulary_head" not in read_model(file.parent).parameters
    assert "promises a vocabulary_head" in caplog.text


def test_a_multi_label_classifier_is_left_out(small_model, tmp_path, caplog):
    file = export(small_model("bert-base", ["pooler", "classifier"]), tmp_path / "out") / "config.json"
    file.write_text(file.read_text().replace("single_label", "multi_label"))
    assert "classifier" not in read_model(file.parent).parameters
    assert "several labels" in caplog.text


def test_refuses_a_classifier_that_would_read_another_token(small_model, tokenizer, tmp_path):
    model = small_model("llama-tiny", ["classifier"])
    folder = export(model, tmp_path / "out")
    tokenizer.save(folder)  # which closes every text with the end token
    record = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(record | {"pad_token_id": model.tokenizer.special.end}))
    with pytest.raises(UserError, match="pad_token_id"):
        read_model(folder)


def test_refuses_weights_that_are_cut_short(tensors, folder_with):
    file = folder_with(tensors) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(UserError, match="damaged"):
        read_model(file.parent)
