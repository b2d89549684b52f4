from dataclasses import replace

import jax
import numpy as np
import pytest

from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.presets import preset
from isoflop.objectives.finetuning import Classification, Tagging
from isoflop.tasks.batching import Examples
from isoflop.tasks.encoding import Example
from isoflop.tasks.forward import _Head, _run
from isoflop.tasks.packing import packed_batches, row_lengths

SPECIAL = SpecialTokens(30, 0, 1, 2, 3, sentinels=(), all=(0, 1, 2, 3))


def random_examples(generator, count, longest):
    sizes = generator.integers(1, longest + 1, count)
    return [
        Example(row, generator.integers(4, 30, size).tolist(), generator.integers(0, 2, size).tolist(), 0)
        for row, size in enumerate(sizes)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_every_example_is_packed_once_and_whole_with_little_padding(seed):
    generator, devices = np.random.default_rng(seed), 1 + seed % 3
    examples = random_examples(generator, 1500, 40) + random_examples(generator, seed, 512)
    lengths = row_lengths(preset("bert-base"), Examples(examples, None, 0).sizes, compilation=1e10)
    batches = list(packed_batches(examples, lengths, 1024, devices, pad=0, pooled=False))
    assert sorted(index for places, _ in batches for index in places) == list(range(len(examples)))
    for places, batch in batches:
        assert all(batch["tokens"][place].tolist() == examples[index].ids for index, place in places.items())
        assert len(batch["tokens"]) % devices == 0
    assert len({batch["tokens"].shape for _, batch in batches}) <= 2
    assert np.mean(np.concatenate([batch["mask"].ravel() > 0 for _, batch in batches[:-1]])) > 0.8


@pytest.mark.parametrize(
    ("name", "changes", "objective"),
    [
        ("roberta-base", {"segments": 2}, Classification(3)),
        ("bert-base", {}, Tagging(3)),
        ("modern-tiny", {"pooling": "mean", "global_every": 2, "local_reach": 3}, Classification(3)),
    ],
)
def test_a_packed_text_gets_the_logits_that_it_gets_alone(name, changes, objective):
    shape = {"vocabulary_size": 30, "layers": 2, "width": 16, "feed_forward_width": 24, "heads": 2}
    model, generator = replace(preset(name), **shape | changes), np.random.default_rng(0)
    examples, pooled = random_examples(generator, 9, 20), objective.head == "classifier"
    alone = Examples(examples, objective, 0).batch(np.arange(9), 9, (20, 0))
    shapes = jax.eval_shape(_Head(model, objective).init, jax.random.key(0), alone | {"pad": np.zeros((9, 1), int)})
    weights = jax.tree.map(lambda leaf: generator.normal(0, 0.5, leaf.shape).astype(np.float32), shapes["params"])
    [(places, batch)] = packed_batches(examples, [64], 256, 3, pad=0, pooled=pooled)
    expected, found = (np.asarray(_run(model, objective, SPECIAL, weights, each)) for each in (alone, batch))
    assert batch["mask"].max() > 2
    for index, place in places.items():
        own = expected[index] if pooled else expected[index, : len(examples[index].ids)]
        np.testing.assert_allclose(found[place], own, atol=1e-4)
