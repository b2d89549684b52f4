"""Generation with small random models."""

import io
import json
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import special

import isoflop
from isoflop.cli.main import main
from isoflop.decoding import batches, network
from isoflop.decoding.generation import generate, generate_ids
from isoflop.errors import UserError
from isoflop.hub.network import WithHeads


def uncached(model, prompts, texts):
    """Each text's log-probabilities [tokens, words], from the forward pass that training uses."""

    def padded(rows):
        return np.array([[*row, *[0] * (100 - len(row))] for row in rows])

    if model.config.architecture == "decoder":
        tokens, starts = padded(map(list.__add__, prompts, texts)), [len(prompt) - 1 for prompt in prompts]
        inputs = tokens, np.ones(tokens.shape, bool)
    else:
        starts = [0] * len(texts)
        inputs = padded(prompts), padded(prompts) > 0, padded([0, *text] for text in texts)
    outputs = jax.jit(WithHeads(model.config, ("vocabulary_head",)).apply)({"params": model.parameters}, *inputs)
    logits = special.log_softmax(np.asarray(outputs["vocabulary_head"]), axis=-1)
    return [row[start : start + len(text)] for row, start, text in zip(logits, starts, texts, strict=True)]


@pytest.mark.parametrize("kind", ["llama", "t5", pytest.param("odd", marks=pytest.mark.slow)])
def test_cached_beams_score_as_the_uncached_model_does(kind, small, prompts):
    """40 steps outgrow the first cache, and a length penalty keeps the beams alive for that long."""
    model, settings = small(kind), batches.Decoding(beams=3, length_penalty=3.0, max_new_tokens=40)
    found = [pair for each in batches.decode(model, prompts, settings) for pair in each]
    texts = [ids for ids, _ in found]
    assert len(texts) == 3 * len(prompts) and max(map(len, texts)) == 40
    rows = uncached(model, [prompt for prompt in prompts for _ in range(3)], texts)
    expected = [row[np.arange(len(ids)), ids].sum() / len(ids) ** 3 for row, ids in zip(rows, texts, strict=True)]
    np.testing.assert_allclose([score for _, score in found], expected, rtol=1e-4)


def test_greedy_is_the_uncached_argmax_in_any_batch(small, prompts):
    model = small("llama")
    texts = generate_ids(model, prompts, max_new_tokens=20)
    assert texts == generate_ids(model, prompts, max_new_tokens=20, batch=1)
    assert texts == [row.argmax(-1).tolist() for row in uncached(model, prompts, texts)]


def test_new_prompts_and_weights_compile_nothing(small, prompts):
    model = small("llama")
    generate_ids(model, prompts[3:4], max_new_tokens=20)
    programs = network.write._cache_size(), network._read_chunk._cache_size()
    generate_ids(replace(model), prompts[1:2], max_new_tokens=7)
    assert (network.write._cache_size(), network._read_chunk._cache_size()) == programs
    assert batches.place(model, "float32") is batches.place(model, "float32")


def test_a_replaced_weight_is_used(small, prompts):
    model = replace(small("llama"), parameters=jax.tree.map(np.copy, small("llama").parameters))
    assert generate_ids(model, prompts[3:4], max_new_tokens=3) != [[0, 0, 0]]
    output = model.parameters["vocabulary_head"]["output"]
    output["kernel"] = output["kernel"] * 0
    assert generate_ids(model, prompts[3:4], max_new_tokens=3) == [[0, 0, 0]]


@pytest.mark.slow
def test_a_sample_depends_on_the_seed_and_the_prompts_place_alone(small, prompts):
    model, repeated, settings = small("llama"), [*prompts[:5], *prompts[3:4] * 3], {"top_p": 0.95, "max_new_tokens": 20}
    texts = generate_ids(model, repeated, **settings)
    assert texts == generate_ids(model, repeated, batch=1, **settings)
    assert texts != generate_ids(model, repeated, seed=1, **settings)
    assert len({tuple(text) for text in texts[5:]}) == 3


def test_streamed_pieces_make_up_the_text(small):
    pieces = []
    [written] = generate(small("llama"), "a b c", stream=pieces.append, max_new_tokens=20)
    assert len(pieces) > 1 and "".join(pieces) == written.text
    assert [written] == generate(small("llama"), "a b c", max_new_tokens=20)


@pytest.mark.slow
def test_a_text_stops_at_the_models_length_and_says_so(small, caplog):
    model, prompt = small("llama"), np.random.default_rng(0).integers(5, 20, 197).tolist()
    [ids] = generate_ids(model, [prompt])
    assert "1 of 1 texts stopped at the model's length of 200" in caplog.text
    tokens = np.array([prompt + ids])
    apply = jax.jit(WithHeads(model.config, ("vocabulary_head",)).apply)
    assert (
        apply({"params": model.parameters}, tokens, tokens >= 0)["vocabulary_head"][0, 196:199].argmax(-1).tolist()
        == ids
    )


@pytest.mark.slow
def test_bf16_scores_are_near_those_of_float32(small):
    exact, rounded = (
        generate(small("t5"), "a b c", beams=2, max_new_tokens=2, precision=each)[0].score
        for each in ("float32", "bf16")
    )
    assert 0 < abs(exact - rounded) < 0.05


@pytest.mark.parametrize(
    ("kind", "text", "settings", "message"),
    [
        ("llama", " \n", {}, "The prompt is empty"),
        ("llama", ["a", ""], {}, "Prompt 2 is empty"),
        ("llama", "a\udcff", {}, "not UTF-8"),
        ("llama", "a " * 199, {}, "has 200 tokens, and the model's length is 200, prompt and new text together"),
        ("t5", "a " * 200, {}, "has 201 tokens, and the model's length is 200"),
        ("encoder", "a", {}, "is an encoder"),
        ("llama", "a", {"top_p": 0}, "above 0 and at most 1"),
        ("llama", "a", {"strategy": "top-p", "top_p": 1.5}, "above 0 and at most 1"),
        ("llama", "a", {"temperature": 0}, "use greedy"),
        ("llama", "a", {"strategy": "greedy", "top_k": 5}, "top_k has no effect"),
        ("llama", "a", {"beams": 2, "n_best": 3}, "Raise beams"),
        ("llama", "a", {"beams": 30}, "only 23 beams"),
        ("llama", "a", {"max_new_tokens": 0}, "above 0"),
        ("llama", "a", {"chat": True}, "no chat template"),
        ("llama", "a", {"num_beams": 2}, "Did you mean 'beams'"),
    ],
)
def test_mistakes(kind, text, settings, message, small):
    with pytest.raises(UserError, match=message):
        generate(small(kind), text, **settings)


def test_a_t5_that_became_a_tagger_is_refused(small):
    backbone = {name: part for name, part in small("t5").parameters["backbone"].items() if name != "decoder"}
    with pytest.raises(UserError, match="without its decoder"):
        generate(replace(small("t5"), parameters=small("t5").parameters | {"backbone": backbone}), "a")


@pytest.fixture
def command(small, monkeypatch, capsys):
    monkeypatch.setattr(isoflop, "load", lambda source: small("llama"), raising=False)

    def call(*arguments, piped=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(piped))
        status = main(["generate", "model", "--max-new-tokens", "20", *arguments])
        return status, *capsys.readouterr()

    return call


def test_prompts_come_from_arguments_a_file_or_a_pipe(command, small, tmp_path):
    texts = [each.text for each in generate(small("llama"), ["x=3", "a b"], max_new_tokens=20, batch=1)]
    (tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbfx=3\r\n\r\na b\r\n")
    assert [each["text"] for each in json.loads(command("x=3", "a b", "batch=1", "--json")[1])] == texts
    assert command("--file", str(tmp_path / "prompts.txt"), "batch=1")[1].splitlines() == texts
    assert command("batch=1", piped="x=3\na b\n")[1].splitlines() == texts
    assert command("--whole", piped="a\nb\n")[1] == texts[1] + "\n"
    assert command(piped="\n") == (2, "", "isoflop: Standard input is empty. Give a prompt on each line.\n")


@pytest.mark.slow
def test_strategies_side_by_side(command):
    outcomes = json.loads(command("a b", "--strategy", "all", "--beams", "2", "--json")[1])
    assert [each["strategy"] for each in outcomes] == ["greedy", "beam", "top-k", "top-p"]
    assert outcomes[0]["diversity"] <= 1 / 4 < outcomes[2]["diversity"]
    assert outcomes[0]["repetition"] > outcomes[2]["repetition"]
    assert "repetition" in command("a b", "--strategy", "all", "--beams", "2")[1]


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_early_ends_penalties_and_n_best_equal_those_of_transformers(kind, small, prompts, new_ids, tmp_path):
    transformers = pytest.importorskip("transformers")
    folder = isoflop.export(small(kind), tmp_path / "first")
    (folder / "generation_config.json").write_text('{"eos_token_id": [3, 7, 12, 20]}')
    model = isoflop.load(folder)
    folder = isoflop.export(model, tmp_path / "second")  # which must keep the ends
    peer = transformers.AutoModelForCausalLM if kind == "llama" else transformers.AutoModelForSeq2SeqLM
    peer, tokenizer = peer.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.padding_side = "left" if kind == "llama" else "right"
    texts = [model.tokenizer.decode(prompt) for prompt in prompts]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    written = generate(model, texts, max_new_tokens=16)
    assert [each.ids for each in written] == new_ids(peer, inputs, max_new_tokens=16)
    lengths = set()
    for penalty in (-1.0, 0.0, 0.6, 1.0, 2.0):
        settings = {"length_penalty": penalty, "max_new_tokens": 16}
        ours = [best.ids for each in generate(model, texts, beams=4, n_best=3, **settings) for best in each.best]
        assert ours == new_ids(peer, inputs, num_beams=4, num_return_sequences=3, **settings)
        lengths |= set(map(len, ours))
    assert len(lengths) > 4
