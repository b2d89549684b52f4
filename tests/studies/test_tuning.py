import random

import pytest

from isoflop.errors import UserError
from isoflop.studies.held_out import held_out
from isoflop.studies.manifest import Cell, Finetune
from isoflop.studies.tuning import Search, Trial
from isoflop.tasks.prompts import mix
from isoflop.tasks.task import Split, Task


def search(outcomes, has_tasks=True):
    finetunes = (Finetune("pos", 0, ""),) * has_tasks

    def trial(rate, value):
        cell = Cell("mlm", 1, 1, 0, 1, "", "", finetunes, tuned={"rate": rate})
        return Trial(cell, value) if isinstance(value, str) else Trial(cell, "finished", value)

    return Search(tuple(trial(*outcome) for outcome in outcomes.items()))


@pytest.mark.parametrize(
    ("outcomes", "rate", "edge"),
    [
        ({1: 0.5, 3: 0.6, 2: 0.7}, 2, None),
        ({1: 0.5, 3: 0.7, 2: 0.6}, 3, "highest"),
        ({1: -0.1, 2: "diverged", 3: "diverged"}, 1, "lowest"),
        ({1: 0.5, 2: 0.5, 3: 0.5}, 2, None),
        ({1: 0.5, 2: 0.5}, 1, None),
        ({1: 0.7, 2: 0.5, 3: 0.7}, 1, None),
        ({0: 0.9, 1: 0.5}, 0, None),
        ({"adamw": 0.9, "muon": 0.5}, "adamw", None),
    ],
)
def test_the_winner_and_its_edge(outcomes, rate, edge):
    found = search(outcomes)
    assert (found.winner.cell.tuned["rate"], found.edges(found.winner).get("rate")) == (rate, edge)


def test_no_winner_until_every_trial_has_ended_and_losses_are_minimised():
    assert search({1: 0.9, 2: "pending"}).winner is None
    assert search({1: 3.0, 2: 2.0, 3: "diverged"}, has_tasks=False).winner.value == 2.0


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", ["classification", "question_answering"])
def test_held_out_rows_are_training_rows_with_no_copy_left_behind(kind, seed):
    generator = random.Random(seed)
    pairs = [generator.sample(range(25), 2) for _ in range(500)]
    inputs = [tuple(generator.choice(["text {}", "Text  {}"]).format(number) for number in pair) for pair in pairs]
    task = Task("pairs", kind, (), Split(inputs, list(range(500))), {"dev": Split([("a", "b")], [-1])}, ("f1",))
    train, (held,) = held_out(task).train, held_out(task).dev.values()
    assert sorted(train.targets + held.targets) == list(range(500))
    assert 100 <= len(held.targets) < 135
    texts = [
        {pairs[row][1] if kind == "question_answering" else frozenset(pairs[row]) for row in split.targets}
        for split in (train, held)
    ]
    assert not texts[0] & texts[1]


def test_a_mixture_holds_out_rows_of_each_part_and_keeps_its_weights():
    def part(name, rows, dev):
        train = Split([(f"{name} {row}",) for row in range(rows)], [row % 2 for row in range(rows)])
        return Task(name, "classification", ("no", "yes"), train, {"dev": Split([(dev,)], [0])}, ("accuracy",))

    first, second = (held_out(mix("both", [(part("a", 50, dev), 3), (part("b", 10, dev), 1)])) for dev in "xy")
    assert first.hash == second.hash
    assert {name: len(split.inputs) for name, split in first.dev.items()} == {"a": 10, "b": 2}
    assert (len(first.train.inputs), sum(first.train.weights[:40])) == (48, pytest.approx(0.75))


def test_one_text_cannot_be_split():
    with pytest.raises(UserError, match="only one text"):
        held_out(Task("same", "classification", ("0", "1"), Split([("a",), ("A",)], [0, 1]), {}, ("f1",)))
