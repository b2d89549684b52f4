import random
from dataclasses import replace

import jax
import numpy as np
import pytest

from isoflop.data.tokenizer_training import train_tokenizer
from isoflop.hub.network import WithHeads
from isoflop.models.presets import preset
from isoflop.models.task_heads import TASK_HEADS
from isoflop.pretrained import Model

LABELS = ("no", "maybe", "yes")


@pytest.fixture(scope="session")
def texts():
    """Made-up sentences of unequal lengths."""
    generator = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
    words = ["".join(generator.choices(syllables, k=2)) for _ in range(100)]
    return [" ".join(generator.choices(words, k=2 + 5 * (number % 3))) + "." for number in range(200)]


@pytest.fixture(scope="session")
def tokenizer(texts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    (folder / "corpus.txt").write_text("\n".join(texts))
    return train_tokenizer([folder / "corpus.txt"], "wordpiece", 150, folder / "tokenizer")


@pytest.fixture(scope="session")
def small_model(tokenizer):
    """A preset shrunk, with no bias at 0 and no scale at 1, so that a tensor in the wrong place shows."""

    def build(name, heads=(), labels=LABELS, **changes):
        config = preset(name)
        sizes = {"vocabulary_size": 160, "max_length": 64, "layers": 2, "width": 16, "feed_forward_width": 24}
        sizes |= {"heads": 4, "key_value_heads": config.key_value_heads and 2, "head_width": config.head_width and 6}
        config = replace(config, **sizes | {"embedding_width": config.embedding_width and 8} | changes)
        generator = np.random.default_rng(0)
        parameters = jax.tree.map_with_path(
            lambda path, leaf: generator.normal(path[-1].key == "scale", 0.3, leaf.shape).astype(np.float32),
            WithHeads(config, tuple(heads), len(labels) or 1).shapes(),
        )
        framed = tokenizer.framed_for(config.architecture) if set(heads) & set(TASK_HEADS) else tokenizer
        return Model(config, parameters, framed, labels if {"classifier", "tagger"} & set(heads) else ())

    return build


@pytest.fixture(scope="session")
def logit_error():
    """The worst difference from a Transformers model on a padded batch, as a share of the largest logit."""
    torch = pytest.importorskip("torch")

    def measure(model, peer, inputs):
        inputs = {key: np.asarray(value) for key, value in inputs.items()}
        tokens, mask = inputs["input_ids"], inputs["attention_mask"] > 0
        assert not mask.all()
        second, real = inputs.get("token_type_ids"), mask
        if model.config.architecture == "encoder_decoder" and not model.parameters.keys() & TASK_HEADS:
            second = inputs["decoder_input_ids"] = np.roll(tokens, 1, axis=0)[:, :-1].copy()
            real = np.ones(second.shape, bool)
        with torch.no_grad():
            theirs = dict(peer.eval()(**{key: torch.tensor(value) for key, value in inputs.items()}))
        if "start_logits" in theirs:
            theirs["logits"] = torch.stack([theirs["start_logits"], theirs["end_logits"]], dim=-1)
        name = type(peer).__name__
        heads = {
            "logits": next((head for suffix, head in HEADS.items() if name.endswith(suffix)), "vocabulary_head"),
            "prediction_logits": "vocabulary_head",
            "seq_relationship_logits": "pair_head",
            "sop_logits": "pair_head",
            "last_hidden_state": "backbone",
        }
        keys = {*model.parameters, *(["vocabulary_head"] if model.config.architecture != "encoder" else [])}
        network = WithHeads(model.config, tuple(sorted(keys)), len(model.labels) or 1, model.tokenizer.special.pad)
        ours = jax.jit(network.apply)({"params": model.parameters}, tokens, mask, second)
        errors = []
        for key in heads.keys() & theirs.keys():
            expected, actual = theirs[key].numpy(), np.asarray(ours[heads[key]])
            assert actual.shape == expected.shape
            if expected.shape[:2] == real.shape:
                expected, actual = expected[real], actual[real]
            errors.append(abs(actual - expected).max() / abs(expected).max())
        return max(errors)

    return measure


# Where `logits` are not those of the vocabulary.
HEADS = {
    "ElectraForPreTraining": "discriminator_head",
    "NextSentencePrediction": "pair_head",
    "SequenceClassification": "classifier",
    "TokenClassification": "tagger",
    "QuestionAnswering": "span_head",
}
