"""What generation needs of a tokenizer."""

import json
import random

import pytest
import tokenizers

from isoflop.data.tokenizer import load_tokenizer
from isoflop.data.tokenizer_training import train_tokenizer
from isoflop.errors import UserError

TEMPLATE = """\
{% for message in messages %}
  {% generation %}{{ bos_token + message.role }} {{ message.content | tojson }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}{{ eos_token }}{% endif %}"""
CODE = "def größe(x):\n\n    return  x\t# 日本語 🙂\n"


@pytest.fixture(scope="module")
def lossless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    (folder / "corpus.jsonl").write_text(json.dumps({"text": "def size(x):\n    return x\n" * 9}))
    return train_tokenizer([folder / "corpus.jsonl"], "bytes", 310, folder / "tokenizer")


@pytest.fixture
def llama(tmp_path):
    """Builds a tokenizer like Llama 2's, with these further settings."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True)
    tokenizers.Tokenizer(model).save(str(tmp_path / "tokenizer.json"))

    def build(**settings):
        settings |= {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        return load_tokenizer(tmp_path)

    return build


def test_a_byte_level_tokenizer_keeps_line_breaks(lossless):
    assert lossless.decode(lossless.prompt_ids(CODE), special=False) == CODE


@pytest.mark.parametrize("template", [TEMPLATE, [{"name": "default", "template": TEMPLATE}]])
def test_chat_templates_and_ends_are_kept_and_leave_the_hash_alone(template, llama, tmp_path):
    plain = llama()
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [4, 2]}')
    llama(chat_template=template).save(tmp_path / "saved")
    tokenizer = load_tokenizer(tmp_path / "saved")
    assert tokenizer.decode(tokenizer.prompt_ids("é <")) == '<s>user "é <"</s>'
    assert tokenizer.prompt_ids("a", chat=False) == plain.prompt_ids("a") == [1, 3, 4]
    assert (tokenizer.hash, tokenizer.ends, plain.ends) == (plain.hash, (2, 4), (2,))


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{{ messages.pop() }}", "{% if %}"])
def test_a_failing_template_is_one_message(template, llama):
    with pytest.raises(UserError, match=r"chat template failed.*chat=false"):
        llama(chat_template=template).prompt_ids("a")


@pytest.mark.parametrize(("architecture", "ids"), [("decoder", [2, 3, 4]), ("encoder_decoder", [3, 4, 2])])
def test_a_model_from_scratch_is_prompted_as_it_was_pre_trained(architecture, ids, llama, tmp_path):
    original = llama(chat_template=TEMPLATE)
    assert original.framed_for(architecture) is original
    original.framed_for(architecture, from_scratch=True).save(tmp_path / "run")
    framed = load_tokenizer(tmp_path / "run")
    assert framed.prompt_ids("a") == ids
    assert framed.stems_from(original) and framed.special.all == original.special.all


def test_settled_text_is_never_taken_back(lossless, llama, tmp_path):
    (tmp_path / "t5").mkdir()
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁n", "▁'", "'", "t", "ve", "s", ".", "▁.", "▁word"]
    unigram = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2)
    tokenizers.Tokenizer(unigram).save(str(tmp_path / "t5/tokenizer.json"))
    settings = {"tokenizer_class": "T5Tokenizer", "clean_up_tokenization_spaces": True}
    (tmp_path / "t5/tokenizer_config.json").write_text(json.dumps(settings))
    tidying, generator = load_tokenizer(tmp_path / "t5"), random.Random(0)
    assert tidying.decode([12, 4, 6, 7, 11, 1], special=False) == "wordn't."
    for tokenizer, text in ((lossless, CODE), (llama(), CODE + " a"), (tidying, "word n't 've ' 's . word")):
        whole = tokenizer.prompt_ids(text)
        assert len(tokenizer.decode_settled(whole)) > 10
        for _ in range(200):
            ids = [generator.choice(whole) if generator.random() < 0.3 else index for index in whole]
            final = tokenizer.decode(ids, special=False)
            assert all(final.startswith(tokenizer.decode_settled(ids[:end])) for end in range(len(ids)))
