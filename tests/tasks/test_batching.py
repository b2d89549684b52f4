from itertools import combinations, islice

import numpy as np
import pytest

from isoflop.models.presets import preset
from isoflop.objectives.finetuning import Classification
from isoflop.tasks.batching import Examples, choose_shapes, enclosing, first_fit, row_flops
from isoflop.tasks.encoding import Example
from isoflop.tasks.forward import batches

MODEL = preset("t5-small")


def examples_of(lengths, weights=None):
    rows = [Example(row, [5] * size, [0] * size, row) for row, size in enumerate(lengths)]
    return Examples(rows, Classification(), pad=0, weights=weights)


@pytest.mark.parametrize("count", [1, 7, 8, 333])
def test_an_epoch_counts_every_row_once(count):
    generator = np.random.default_rng(count)
    examples = examples_of(generator.integers(1, 100, count))
    order = examples.shuffled(8, generator)
    for _ in range(2):
        epoch = [examples.batch(next(order), 8, (100, 0)) for _ in range(-(-count // 8))]
        assert sorted(np.concatenate([batch["targets"][batch["counted"]] for batch in epoch])) == list(range(count))
        assert sum(batch["mask"][batch["counted"]].sum() for batch in epoch) == examples.sizes.sum()


def test_a_mixture_is_drawn_by_weight_and_not_by_size():
    examples = examples_of([9] * 1000, np.array([0.75 / 10] * 10 + [0.25 / 990] * 990))
    epoch = np.concatenate(list(islice(examples.shuffled(8, np.random.default_rng(0)), 125)))
    assert abs(np.sum(epoch < 10) - 750) <= 1
    assert np.bincount(epoch)[10:].max() == 1


def test_typical_batches_do_not_depend_on_the_order_of_rows():
    lengths = np.random.default_rng(0).integers(1, 100, 500)
    assert (examples_of(lengths).typical_batches(8) == examples_of(lengths[::-1]).typical_batches(8)).all()


@pytest.mark.parametrize("compilation", [1e10, 1e11, 1e12, 1e15])
def test_the_chosen_shapes_cost_hardly_more_than_the_best_of_all(compilation):
    lengths = np.random.default_rng(0).gamma(3, 8, 2000).clip(1, 80).astype(int)
    sizes = np.stack([lengths, 0 * lengths], axis=1)

    def cost(shapes):
        return row_flops(MODEL, np.array(shapes))[first_fit(shapes, sizes)].sum() + compilation * len(shapes)

    smaller = [(length, 0) for length in range(8, 80, 8)]
    best = min(cost([*some, (80, 0)]) for count in range(8) for some in combinations(smaller, count))
    assert cost(choose_shapes(MODEL, sizes, (80, 0), compilation)) <= 1.02 * best


@pytest.mark.parametrize("seed", range(20))
def test_every_example_is_predicted_once_in_a_shape_that_holds_it(seed):
    generator = np.random.default_rng(seed)
    sizes, devices = generator.integers(1, [512, 60], (generator.integers(1, 400), 2)), 1 + seed % 3
    shapes = choose_shapes(MODEL, sizes, enclosing(sizes, MODEL), 1e10)
    found = list(batches(shapes, sizes, 1024, devices))
    assert sorted(np.concatenate([indices for indices, _, _ in found])) == list(range(len(sizes)))
    for indices, rows, shape in found:
        assert len(indices) <= rows and rows % devices == 0 and (sizes[indices] <= shape).all()
    assert len({(rows, shape) for _, rows, shape in found}) <= len(shapes)
