import jax
import numpy as np
import pytest
from scipy.stats import kstest

from isoflop.models.noise import Noise, dropout

SHAPE = (16, 4, 64, 64)  # examples, heads, positions, features


@jax.jit
def dropped(seed=0, step=0, layer=0):
    noise = Noise.of(seed, step, np.arange(SHAPE[0])).fold(layer)
    return dropout(np.ones(SHAPE, np.float32), 0.1, noise, np.arange(SHAPE[2])[None])


def assert_uncorrelated(first, second):
    assert abs(np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]) < 4 / np.size(first) ** 0.5


def test_draws_are_uniform_and_names_give_independent_streams():
    noise = Noise.of(0, 0, np.arange(200))
    first, second = jax.jit(lambda: (noise.fold("one").uniform(500), noise.fold("two").uniform(500)))()
    assert 0 <= first.min() <= first.max() < 1
    assert kstest(np.ravel(first), "uniform").pvalue > 0.001
    assert_uncorrelated(first, second)


def test_dropout_drops_its_rate_and_keeps_the_mean():
    values = np.asarray(dropped(0, 0, 0))
    assert np.mean(values == 0) == pytest.approx(0.1, abs=0.002)
    np.testing.assert_allclose(np.unique(values), [0, 1 / 0.9], rtol=1e-6)


@pytest.mark.parametrize("axis", range(len(SHAPE)))
def test_dropout_is_independent_along_every_axis(axis):
    values = np.moveaxis(np.asarray(dropped(0, 0, 0)), axis, 0)
    assert_uncorrelated(values[1:], values[:-1])


@pytest.mark.parametrize(
    ("first", "second"),
    [((0, 0, 0), (1, 0, 0)), ((0, 0, 0), (0, 1, 0)), ((0, 0, 0), (0, 0, 1)), ((1, 0, 0), (0, 1, 0))],
)
def test_dropout_is_independent_across_seeds_steps_and_layers(first, second):
    assert_uncorrelated(dropped(*first), dropped(*second))


def test_dropout_depends_on_coordinates_and_not_on_the_batchs_layout():
    rows, positions = np.array([9, 3]), np.array([[5, 60, 2]])
    part = jax.jit(lambda: dropout(np.ones((2, 4, 3, 64), np.float32), 0.1, Noise.of(0, 0, rows).fold(0), positions))()
    np.testing.assert_array_equal(part, np.asarray(dropped(0, 0, 0))[rows][:, :, positions[0]])
