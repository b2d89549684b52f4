import numpy as np
import pytest

import isoflop
from isoflop.models.presets import preset
from isoflop.tasks.encoding import Reading, answered_prompts, passages, sentences
from isoflop.tasks.kinds import KINDS, ReadingConfig
from isoflop.tasks.task import Split

WORDS = ["film", "goodbad", "book,", "the"]


@pytest.fixture(scope="module")
def tokenizer(toy, tmp_path_factory):
    return isoflop.train_tokenizer([toy / "corpus.txt"], "wordpiece", 200, tmp_path_factory.mktemp("tokenizer"), True)


def test_every_word_of_a_long_sentence_is_tagged_once(tokenizer):
    words = tuple(np.random.default_rng(0).choice(["film", "goodbad", "thea" * 9], 60))
    examples = list(sentences(Split([words], [list(range(60))]), tokenizer, preset("bert-base"), Reading(12)))
    assert max(len(example.ids) for example in examples) <= 12
    assert [tag for example in examples for tag in example.target] == list(range(60))
    first_pieces = [example.ids[start] for example in examples for start in example.places]
    assert first_pieces == [pieces[0] for pieces in tokenizer.encode_words([words])[0]]


@pytest.mark.parametrize("seed", range(12))
def test_windows_cover_the_passage_and_point_at_the_answer(tokenizer, seed):
    generator = np.random.default_rng(seed)
    before, after = (" ".join(generator.choice(WORDS, generator.integers(0, 40))) for _ in range(2))
    passage, length = f"{before} song shines {after}", int(generator.integers(14, 40))
    split = Split([("the film " * (1 + 20 * (seed % 2)), passage)], [[(len(before) + 1, "song shines")]])
    windows = list(passages(split, tokenizer, preset("bert-base"), Reading(length, 30, stride=4)))
    assert all(len(window.ids) <= length and window.truncated == seed % 2 for window in windows)
    covered = {tuple(span) for window in windows for span in window.characters}
    assert covered == set(tokenizer.encode_with_offsets([passage])[0].offsets)
    found = {tokenizer.decode(window.ids[window.target[0] : window.target[1] + 1]) for window in windows}
    assert found - {"[CLS]"} == {"song shines"}


@pytest.mark.parametrize("name", ["t5-tiny", "llama-tiny"])
def test_a_long_prompt_keeps_both_its_ends_and_its_whole_answer(tokenizer, name):
    model, prompt = preset(name), "song " + "the film " * 50 + "book"
    tokenizer = tokenizer.framed_for(model.architecture)
    split = Split([(prompt,), ("a song",), ("a song",)], [["good tale"], ["good tale"], ["good " * 9]])
    long, short, wordy = answered_prompts(split, tokenizer, model, Reading(12, 8))
    whole, [answer] = tokenizer.prompt_ids(prompt), tokenizer.encode(["good tale"])
    assert long.target == short.target == [*answer, tokenizer.special.end]
    assert long.ids == whole[:9] + whole[-3:] + answer * (name == "llama-tiny")
    assert [each.truncated for each in (long, short, wordy)] == [True, False, True]
    assert len(wordy.target) == 8 and tokenizer.special.end not in wordy.target


@pytest.mark.parametrize("length", [None, 100, 10**6])
def test_a_decoders_prompt_and_answer_fit_its_positions(length):
    model, kind = preset("llama-tiny"), "text_to_text"
    reading = ReadingConfig(length, answer_length=length).reading(KINDS[kind].reading, model, kind)
    assert min(reading.length, reading.answer_length) >= 100
    assert reading.length + reading.answer_length <= model.max_length
