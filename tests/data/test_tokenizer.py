import io
import json
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers

from isoflop.data.tokenizer import Encoded, load_tokenizer
from isoflop.data.tokenizer_training import KINDS, _sample, train_tokenizer
from isoflop.errors import UserError

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "##s", "[", "]", "mask"]


@pytest.fixture
def vocabulary(tmp_path):
    (tmp_path / "vocab.txt").write_text("\r\n".join(PIECES) + "\r\n", encoding="utf-8-sig")
    return tmp_path / "vocab.txt"


@pytest.fixture(scope="module", params=KINDS)
def trained(request, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return train_tokenizer([corpus], request.param, 300, folder), request.param, folder


def test_word_list_by_hand(vocabulary):
    tokenizer = load_tokenizer(vocabulary)
    assert tokenizer.encode(["The cats [MASK] dog"]) == [[5, 6, 7, 8, 10, 9, 1]]
    assert tokenizer.encode_inputs(["the [MASK]"]) == [Encoded([2, 5, 4, 3], [0] * 4, False)]
    assert tokenizer.encode_inputs(["the the the the", "the"], ["cats", "cat"], max_length=7) == [
        Encoded([2, 5, 5, 3, 6, 7, 3], [0, 0, 0, 0, 1, 1, 1], True),
        Encoded([2, 5, 3, 6, 3], [0, 0, 0, 1, 1], False),
    ]
    assert tokenizer.encode_words([["cats", "\u200b", "the"], []]) == [[[6, 7], [1], [5]], []]
    assert tokenizer.frame([5], [6, 7]) == ([2, 5, 3, 6, 7, 3], [0, 0, 0, 1, 1, 1])
    assert tokenizer.decode([5, 6, 7]) == "the cats"
    assert tokenizer.word_starts.tolist() == [piece != "##s" for piece in PIECES]
    with pytest.raises(UserError, match="at least 5"):
        tokenizer.encode_inputs(["the"], ["cat"], max_length=4)


def test_bare_word_list_with_capitals_keeps_case(vocabulary, tmp_path):
    vocabulary.write_text("\n".join([*PIECES, "The"]))
    load_tokenizer(vocabulary).save(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved").encode(["The the"]) == [[11, 5]]


def test_chat_template_is_kept(vocabulary, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    load_tokenizer(tmp_path).save(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/tokenizer_config.json").read_text())["chat_template"] == "{{ messages }}"


def test_t5_layout_agrees_with_sentencepiece(documents, tmp_path):
    model = io.BytesIO()
    layout = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(documents), model_writer=model, vocab_size=200, minloglevel=2, **layout
    )
    (tmp_path / "spiece.model").write_bytes(model.getvalue())
    tokenizer = load_tokenizer(tmp_path / "spiece.model")
    truth = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert tokenizer.encode(documents[:20]) == truth.encode(documents[:20])
    assert tokenizer.special.sentinels == tuple(range(299, 199, -1))
    assert (tokenizer.special.start, tokenizer.special.end, tokenizer.special.mask) == (None, 1, None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('{"tokenizer_class": "BertJapaneseTokenizer"}', "BertJapaneseTokenizer"),
        ('{"tokenizer_class": "T5Tokenizer"}', "takes a Unigram"),
        ('{"auto_map": {"AutoTokenizer": ["own.Own", null]}}', "never runs"),
        ('{"added_tokens_decoder": {"99": {"content": "new"}}}', "the id 99"),
        ("{", "damaged"),
    ],
)
def test_what_cannot_be_matched_is_refused(settings, message, vocabulary, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(settings)
    with pytest.raises(UserError, match=message):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("name", ["tokenizer.json", "vocab.txt", "spiece.model"])
def test_folder_without_a_sound_tokenizer(name, tmp_path):
    with pytest.raises(UserError, match="holds no tokenizer"):
        load_tokenizer(tmp_path)
    (tmp_path / name).write_text("something else")
    with pytest.raises(UserError, match="not a tokenizer"):
        load_tokenizer(tmp_path)


def test_trained_tokenizer_serves_every_objective(trained, sentences):
    tokenizer, kind, folder = trained
    special = tokenizer.special
    assert tokenizer.size == special.vocabulary_size == 300
    assert tokenizer.pieces([special.pad, special.start, special.end, special.mask]) == [PIECES[0], *PIECES[2:5]]
    assert tokenizer.pieces(special.sentinels) == [f"<extra_id_{number}>" for number in range(37)]
    assert load_tokenizer(folder).hash == load_tokenizer(folder / "tokenizer.json").hash == tokenizer.hash
    assert not {special.mask, special.end, *special.sentinels} & set(tokenizer.encode(["[MASK] [SEP] <extra_id_0>"])[0])

    words = sentences[0][1][:-1].split()
    ids = tokenizer.encode([" ".join(words)])[0]
    pieces = tokenizer.encode_words([words])[0]
    assert tokenizer.decode(ids) == " ".join(words)
    assert [token for word in pieces for token in word] == ids
    starts = [place == 0 for word in pieces for place in range(len(word))]
    starts[0] = kind != "bytes"  # which knows a word's start by the space before it
    assert tokenizer.word_starts[ids].tolist() == starts


def test_another_process_trains_the_same_tokenizer(trained, corpus, tmp_path):
    tokenizer, kind, _ = trained
    script = (
        "import sys; import isoflop.data.examples; from isoflop.data.tokenizer_training import train_tokenizer;"
        "print(train_tokenizer([sys.argv[1]], sys.argv[2], 300, sys.argv[3]).hash, 'jax' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, corpus, kind, tmp_path], text=True)
    assert output.split() == [tokenizer.hash, "False"]


@pytest.mark.parametrize("kind", KINDS)
def test_lower_casing_keeps_accents(kind, write_corpus, tmp_path):
    tokenizer = train_tokenizer([write_corpus(["Größe ışık がぎ"] * 3)], kind, 300, tmp_path, lowercase=True)
    umlaut = "o\u0308" if kind == "bytes" else "ö"  # bytes are not normalised
    assert tokenizer.decode(tokenizer.encode(["GRO\u0308ßE ışık がぎ"])[0]) == f"gr{umlaut}ße ışık がぎ"


def test_sample_is_bounded_and_spread(write_corpus):
    sample = _sample([write_corpus([f"{number:010}" for number in range(10_000)])], characters=5_000)
    assert 400 < len(sample) <= 550
    assert 4_500 < sum(map(int, sample)) / len(sample) < 5_500


def test_bad_requests_leave_the_disk_alone(corpus, write_corpus, tmp_path):
    for paths, kind, size, message in [
        ([corpus], "word-piece", 300, "Did you mean 'wordpiece'"),
        ([corpus], "bpe", 5, "too small"),
        ([write_corpus(["".join(map(chr, range(0x4E00, 0x4F00)))])], "bpe", 100, "cannot hold"),
        ([write_corpus([""])], "bpe", 300, "empty"),
    ]:
        with pytest.raises(UserError, match=message):
            train_tokenizer(paths, kind, size, tmp_path / "out")
    assert not list(tmp_path.iterdir())
    (tmp_path / "mine.txt").touch()
    with pytest.raises(UserError, match="already holds"):
        train_tokenizer([corpus], "bpe", 300, tmp_path)


@pytest.mark.slow
@pytest.mark.shared_data
@pytest.mark.parametrize("kind", KINDS)
def test_four_languages_survive_a_round_trip(kind, shared_data, tmp_path):
    tokenizer = train_tokenizer([shared_data / "multilingual"], kind, 8192, tmp_path)
    assert (tokenizer.size, len(tokenizer.special.sentinels)) == (8192, 100)
    for text in ["北京是中国的首都。", "これがパンです。", "Die Größe der Häuser", "İstanbul'da ışık çoğaldı"]:
        assert tokenizer.decode(tokenizer.encode([text])[0]).replace(" ", "") == text.replace(" ", "")


@pytest.mark.parametrize(
    ("architecture", "one", "two"),
    [
        ("encoder", [2, 5, 3], [2, 5, 3, 6, 3]),
        ("decoder", [3, 5], [3, 5, 3, 6]),
        ("encoder_decoder", [5, 3], [5, 3, 6, 3]),
    ],
)
def test_framing_follows_the_architecture(architecture, one, two, vocabulary, tmp_path):
    original = load_tokenizer(vocabulary)
    original.framed_for(architecture).save(tmp_path / "saved")
    framed = load_tokenizer(tmp_path / "saved")
    assert (framed.encode_inputs(["The"])[0].ids, framed.encode_inputs(["The"], ["cat"])[0].ids) == (one, two)
    assert framed.special.all == original.special.all
    assert framed.stems_from(original) and framed.framed_for(architecture) is framed


def test_sentinels_that_are_ordinary_pieces_as_in_mt5(tmp_path):
    pieces = ["<pad>", "</s>", "<unk>", "▁a", "▁<extra_id_1>", "▁<extra_id_0>"]
    model = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2)
    tokenizers.Tokenizer(model).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "extra_ids": 0}')
    assert load_tokenizer(tmp_path).special.sentinels == (5, 4)
