"""MLM, its sentence-pair forms, and causal language modelling."""

import numpy as np

from isoflop.data.examples import Packed, SentencePairs
from isoflop.objectives.causal_lm import CausalLM
from isoflop.objectives.mlm import MaskedLM
from isoflop.objectives.sentence_pair import NextSentencePrediction, SentenceOrderPrediction


def test_mlm_scores_the_originals_and_never_sees_them(trial, tiny, surprise):
    run = trial(MaskedLM(mask_rate=0.5), tiny())
    run.batch["tokens"] = None
    losses, metrics, returned = run.output()
    logits, used = returned["vocabulary_head"], run.weights["mlm"]
    originals = np.take_along_axis(run.raw["tokens"], run.batch["positions"], 1)
    np.testing.assert_allclose(losses["mlm"], surprise(logits, originals), atol=1e-5)
    assert metrics == {"mlm_accuracy": ((logits.argmax(-1) == originals)[used].sum(), used.sum())}


def test_pair_objectives_ask_for_their_own_negatives():
    assert NextSentencePrediction().examples(64) == SentencePairs(64, "random")
    assert SentenceOrderPrediction().examples(64) == SentencePairs(64, "swap")


def test_the_pair_term_is_berts_classifier_beside_an_unchanged_mlm(trial, tiny, batch_of, surprise):
    batch = batch_of(range(5, 20), 20)
    run, plain = trial(NextSentencePrediction(), tiny(), batch), trial(MaskedLM(), tiny(), batch)
    pooler, head = run.parameters["pooler"]["dense"], run.parameters["pair_head"]["output"]
    pooled = np.tanh(run.output()[2]["backbone"][:, 0] @ pooler["kernel"] + pooler["bias"])
    head["bias"] = -(pooled @ head["kernel"]).mean(0)  # so that both answers occur
    logits, labels = pooled @ head["kernel"] + head["bias"], batch["pair_labels"]
    losses, metrics, _ = run.output()
    np.testing.assert_allclose(losses["pair"], surprise(logits, labels), atol=1e-5)
    assert metrics["pair_accuracy"] == ((logits.argmax(-1) == labels).sum(), 15)
    assert metrics["pair_recall"] == (logits.argmax(-1)[labels == 1].sum(), 7)
    plain.parameters = {name: run.parameters[name] for name in plain.parameters}
    np.testing.assert_allclose(losses["mlm"], plain.output()[0]["mlm"], atol=1e-5)


def test_causal_lm_sees_length_positions_and_scores_each_next_token(trial, tiny, batch_of, surprise):
    assert CausalLM().examples(12) == Packed(13, framed=False)
    run = trial(CausalLM(), tiny("llama-tiny"), batch_of([13, 13], 13))
    losses, _, returned = run.output()
    np.testing.assert_array_equal(run.batch["tokens"], run.raw["tokens"][:, :12])
    np.testing.assert_allclose(losses["lm"], surprise(returned["vocabulary_head"], run.raw["tokens"][:, 1:]), atol=1e-5)
    assert run.weights["lm"].sum() == 24
