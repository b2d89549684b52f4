import json
import random

import pytest

from isoflop.data.store import prepare
from isoflop.data.tokenizer_training import train_tokenizer


@pytest.fixture(scope="session")
def sentences():
    """The sentences of 300 made-up documents. As in an encyclopedia, each opens with a short one."""
    generator = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
    words = ["".join(generator.choices(syllables, k=generator.randint(2, 3))) for _ in range(400)]

    def sentence(length):
        return " ".join(generator.choices(words, k=length)).capitalize() + generator.choice("..!?")

    return [
        [sentence(2), *(sentence(generator.randint(3, 12)) for _ in range(generator.randint(1, 16)))]
        for _ in range(300)
    ]


@pytest.fixture(scope="session")
def documents(sentences):
    return [" ".join(document) for document in sentences]


@pytest.fixture(scope="session")
def write_corpus(tmp_path_factory):
    def write(documents):
        path = tmp_path_factory.mktemp("corpus") / "corpus.jsonl"
        path.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
        return path

    return write


@pytest.fixture(scope="session")
def corpus(write_corpus, documents):
    return write_corpus(documents)


@pytest.fixture(scope="session")
def tokenizer(corpus, tmp_path_factory):
    return train_tokenizer([corpus], "wordpiece", 600, tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def store(corpus, tokenizer, tmp_path_factory):
    return prepare([corpus], tokenizer, tmp_path_factory.mktemp("store"), validation_share=0.1)
