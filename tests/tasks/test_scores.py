import math
import random
import re

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score

from isoflop.tasks.scores import entities, score
from isoflop.tasks.task import Split, Task

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def scores(kind, labels, metrics, targets, predicted):
    split = Split([()] * len(targets), targets)
    return score(Task("task", kind, tuple(labels), split, {"dev": split}, metrics), {"dev": predicted})


def test_binary_metrics_equal_their_closed_forms():
    generator = random.Random(0)
    for _ in range(10):
        hits, misses, alarms, rejections = (generator.randint(1, 20) for _ in range(4))
        targets = [1] * (hits + misses) + [0] * (alarms + rejections)
        predicted = np.repeat([1, 0, 1, 0], [hits, misses, alarms, rejections])
        margins = (hits + misses) * (hits + alarms) * (rejections + misses) * (rejections + alarms)
        expected = {
            "accuracy": (hits + rejections) / len(targets),
            "f1": 2 * hits / (2 * hits + misses + alarms),
            "matthews": (hits * rejections - misses * alarms) / math.sqrt(margins),
        }
        assert scores("classification", "ny", tuple(expected), targets, predicted) == pytest.approx(expected)


def test_label_metrics_equal_scikit_learns():
    generator = np.random.default_rng(0)
    for count in (1, 2, 7, 200):
        targets, predicted = generator.integers(0, 4, count).tolist(), generator.integers(-1, 5, count)
        expected = {
            "accuracy": accuracy_score(targets, predicted),
            "macro_f1": f1_score(targets, predicted, labels=sorted({*targets}), average="macro", zero_division=0),
        }
        for given in (predicted, predicted[:, None], predicted.tolist()):
            assert scores("classification", "abcde", tuple(expected), targets, given) == pytest.approx(expected)


@pytest.mark.parametrize("predicted", [["n", "y"], [0.2, 0.9]])
def test_names_or_probabilities_in_place_of_labels_are_refused(predicted):
    with pytest.raises(ValueError, match="numbers of its labels"):
        scores("classification", "ny", ("accuracy",), [0, 1], predicted)


def test_correlations():
    result = scores("similarity", (), ("spearman", "pearson"), [1.0, 2.0, 3.0, 4.0], np.float32([0, 2, 1, 9]))
    assert result == pytest.approx({"spearman": 1 - 6 * 2 / (4 * 15), "pearson": 13 / math.sqrt(5 * 50)})
    assert all(type(value) is float for value in result.values())


@pytest.mark.parametrize("predicted", [[2, 2, 2], [0, 0, 0], [1, 1, 1 + 1e-15], [1, math.nan, 2], [1, math.inf, 2]])
def test_constant_or_diverged_similarities_score_zero(predicted):
    assert scores("similarity", (), ("spearman", "pearson"), [1, 2, 3], predicted) == {"spearman": 0, "pearson": 0}


@pytest.mark.parametrize("targets", [[0, 1], [0, 0]])
def test_constant_classes_score_zero(targets):
    assert scores("classification", "ny", ("matthews", "f1"), targets, [0, 0]) == {"matthews": 0, "f1": 0}


def test_further_splits_get_a_suffix():
    split = Split([("a",), ("b",)], [0, 1])
    task = Task("mnli", "classification", ("n", "y"), split, {"matched": split, "mismatched": split}, ("accuracy",))
    assert score(task, {"mismatched": [0, 0], "matched": [0, 1]}) == {"accuracy": 1, "accuracy_mismatched": 0.5}


def test_entity_f1_needs_the_whole_span_and_stops_at_a_sentences_end():
    labels = ("B-X", "I-X", "B-Y", "O")
    # Four true entities and three found, of which two are right: one of them begins with I-X.
    result = scores("tagging", labels, ("f1", "accuracy"), [[0, 1, 3, 0], [0, 3, 2]], [[0, 3, 3, 0], [1, 3, 3]])
    assert result == pytest.approx({"f1": 2 * 2 / (4 + 3), "accuracy": 4 / 7})
    assert scores("tagging", labels, ("f1",), [[3]], [[3]]) == {"f1": 0}


def test_entities_equal_a_regular_expression():
    generator = random.Random(0)
    tags = {"A": "B-a-b", "a": "I-a-b", "C": "B-c", "c": "I-c", ".": "O"}
    for _ in range(300):
        letters = "".join(generator.choices(list(tags), k=10))
        matches = re.finditer("[Aa]a*|[Cc]c*", letters)
        expected = [(match.start(), match.end() - 1, tags[match[0][0]][2:]) for match in matches]
        assert entities(tags[letter] for letter in letters) == expected


def test_entities_with_end_marks():
    assert entities(["S-X", "B-X", "E-X", "I-X", "L-X", "U-X"]) == [(0, 0, "X"), (1, 2, "X"), (3, 4, "X"), (5, 5, "X")]


def test_micro_f1_leaves_out_the_background():
    result = scores("tagging", ("COMMA", "O", "PERIOD"), ("f1",), [[0, 0, 1], [1, 2]], [[0, 2, 1], [0, 2]])
    assert result == pytest.approx({"f1": 2 * 2 / (3 + 4)})


def test_misaligned_tags_are_refused():
    with pytest.raises(ValueError, match="shape"):
        scores("tagging", "XY", ("accuracy",), [[0], [1, 1]], [[0, 1], [1]])


def test_a_tag_that_the_task_lacks_is_a_false_entity():
    assert scores("tagging", ("B-X", "O"), ("f1",), [[0, 1]], [[0, 2]]) == pytest.approx({"f1": 2 / 3})


def test_bleu_equals_its_closed_form_with_uneven_references():
    references = [["a b c d e f g"], ["v w x y", "p q r s"]]
    expected = math.exp(1 - 11 / 9) * (8 / 9 * 6 / 7 * 4 / 5 * 2 / 3) ** 0.25
    result = scores("text_to_text", (), ("bleu",), references, ["a b c d z", "p q r s"])
    assert result == pytest.approx({"bleu": expected})


def test_rouge_stems_and_takes_the_best_reference():
    references, metrics = [["nothing alike", "Cats are running home."]], ("rouge1", "rouge2", "rougeL")
    result = scores("text_to_text", (), metrics, references, ["home, cat are"])
    assert result == pytest.approx({"rouge1": 6 / 7, "rouge2": 2 / 5, "rougeL": 4 / 7})


@pytest.mark.parametrize(
    "text", ["кошка спит дома весь день", "猫在家里睡觉", "ねこはいえでねている", "बिल्ली घर पर सो रही"]
)
def test_other_scripts_are_scored(text):
    assert scores("text_to_text", (), ("rouge2", "bleu"), [[text]], [text]) == pytest.approx({"rouge2": 1, "bleu": 1})
    assert 0.5 < scores("text_to_text", (), ("rouge1",), [[text]], [text[:-2]])["rouge1"] < 1


def test_squad_normalises_and_takes_the_best_answer():
    answers = [[(0, "Denver"), (0, "The Denver Broncos")], [(0, "Santa Clara, California")], [(0, "gold")]]
    result = scores("question_answering", (), ("exact_match", "f1"), answers, ["denver  broncos!", "in California", ""])
    assert result == pytest.approx({"exact_match": 1 / 3, "f1": (1 + 2 / 5) / 3})
