from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chisquare

from isoflop.data.examples import Packed
from isoflop.errors import UserError
from isoflop.objectives.span_corruption import SpanCorruption

SENTINELS = tuple(range(1099, 999, -1))


@pytest.fixture
def corrupt(prepare, special):
    """Corrupts windows in which every token is different."""

    def run(objective, length, rows):
        text = np.tile(np.arange(objective.examples(length).length, dtype=np.int32) + 5, (rows, 1))
        return text, prepare(objective, {"tokens": text}, special=replace(special, sentinels=SENTINELS))[0]

    return run


def spans_of(targets):
    starts = np.flatnonzero(np.isin(targets, SENTINELS))
    return {span[0]: span[1:].tolist() for span in np.split(targets[:-1], starts)[1:]}


def test_lengths_are_t5s(corrupt):
    assert SpanCorruption().examples(512) == Packed(568, framed=False)
    _, batch = corrupt(SpanCorruption(), 512, rows=1)
    assert (batch["tokens"].shape, batch["targets"].shape) == ((1, 512), (1, 114))
    spans = spans_of(batch["targets"][0])
    assert (len(spans), sum(map(len, spans.values()))) == (28, 85)


@pytest.mark.parametrize(
    ("objective", "length"), [(SpanCorruption(), 128), (SpanCorruption(), 3), (SpanCorruption(0.4, 1.0), 31)]
)
def test_inputs_and_targets_give_back_the_text(corrupt, special, objective, length):
    text, batch = corrupt(objective, length, rows=20)
    for original, inputs, targets in zip(text, batch["tokens"], batch["targets"], strict=True):
        spans, is_sentinel = spans_of(targets), np.isin(inputs, SENTINELS)
        assert [token for shown in inputs[:-1] for token in spans.get(shown, [shown])] == original.tolist()
        assert tuple(inputs[is_sentinel]) == tuple(spans) == SENTINELS[: len(spans)]
        assert all(spans.values())
        assert not (is_sentinel[1:] & is_sentinel[:-1]).any()
        assert (len(inputs), inputs[-1], targets[-1]) == (length, special.end, special.end)


def test_every_layout_of_spans_is_equally_likely(corrupt):
    _, batch = corrupt(SpanCorruption(0.4, 2.0), 10, rows=6000)
    layouts = Counter(map(bytes, batch["targets"]))
    assert len(layouts) == 6 * 4  # one cut among 7 kept tokens, and one among 5 hidden ones
    assert chisquare(list(layouts.values())).pvalue > 0.001


def test_the_decoder_reads_the_targets_one_step_late(trial, tiny, special, surprise):
    run = trial(SpanCorruption(), tiny("t5-tiny"))
    losses, _, returned = run.output()
    targets = run.batch["targets"]
    assert run.batch["decoder_tokens"].tolist() == [[special.pad, *row[:-1]] for row in targets.tolist()]
    np.testing.assert_allclose(losses["lm"], surprise(returned["vocabulary_head"], targets), atol=1e-5)
    assert run.weights["lm"].all()


def test_too_few_sentinels_are_refused(prepare, special, tiny):
    with pytest.raises(UserError, match="needs 7 sentinels at this length, and the tokenizer has 3"):
        prepare(SpanCorruption(), SpanCorruption().examples(128).placeholder(1))
    with pytest.raises(UserError, match="has sentinels"):
        SpanCorruption().check(tiny("t5-tiny"), replace(special, sentinels=()))


@pytest.mark.parametrize(
    ("mask_rate", "mean_span", "length"), [(0.15, 3, 2), (0.9, 1, 64), (1, 3, 64), (0.15, 0.5, 64)]
)
def test_impossible_layouts_are_refused(mask_rate, mean_span, length):
    with pytest.raises(UserError, match="mean_span"):
        SpanCorruption(mask_rate, mean_span).examples(length)
