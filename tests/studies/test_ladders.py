"""Budgets that share a trunk, and runs of which only the scores were kept, with real training."""

import random
import shutil
from collections import Counter

import jax
import pytest

import isoflop
from isoflop.errors import Busy
from isoflop.runs.folder import RunFolder
from isoflop.studies import jobs, running
from isoflop.studies.design import design
from isoflop.studies.manifest import read_manifest
from isoflop.studies.work import Inputs, Work
from isoflop.training import loop
from isoflop.training.checkpoints import Checkpoints, read_final
from isoflop.training.optimizers import Schedule
from isoflop.training.trainer import Trainer

WSD = {"optimizer.schedule.kind": "wsd", "optimizer.schedule.warmup_steps": 3}
TUNE = "config.tune = {'optimizer.learning_rate': [1e-2, 1e-3]}"
TIMES = ("seconds", "tokens_per_second", "device_hours")


@pytest.fixture
def sized(toy, tiny, write_study_file, tmp_path):
    """Settings whose budgets buy these steps. The trunks of 10, 22 and 41 are 8, 17 and 32 steps long."""
    settings = tiny | WSD | {"seeds": [0], "corpus": toy / "corpus.txt", "log_every": 4, "validation_batches": 1}
    settings |= {"finetune.steps": 10, "finetune.batch": 8, "finetune.length": 16}
    asked = design(write_study_file(), settings | {"steps": 1}, None, None)
    price = Inputs(asked, tmp_path / "priced").budgets.buy(asked.setups[0], None).flops
    return lambda *steps: settings | {"budgets": [(count + 0.5) * price for count in steps]}


@pytest.fixture
def taken(monkeypatch):
    """The number of each pre-training step that is taken."""
    steps, step = [], Trainer.step

    def counted(trainer, state, batch, clock):
        steps.extend([clock.step] * (type(trainer.learner.objective).__name__ == "MaskedLM"))
        return step(trainer, state, batch, clock)

    monkeypatch.setattr(Trainer, "step", counted)
    return steps


def runs(out):
    """By folder, all that a finished pre-training run holds, apart from times."""
    found = {}
    for run in (RunFolder(path.parent) for path in out.glob("runs/*/result.json")):
        assert [path.name for path in run.checkpoints.iterdir()] == ["final"]
        rows = [{key: row[key] for key in row if key not in TIMES} for row in (*run.metrics(), run.result())]
        found[run.path.name] = (
            run.config(),
            rows,
            jax.tree.map(lambda leaf: leaf.tobytes(), read_final(run.checkpoints)),
        )
    return found


def train(study, out, settings):
    """As `isoflop.run`, without the time that a report takes."""
    asked = design(study, settings, None, None)
    for stage in jobs.stages(asked)[:-1]:
        running.run_jobs(asked, out, stage.name, range(stage.jobs))
    return asked


def test_a_longer_run_has_the_same_rates_throughout_the_trunk():
    generator = random.Random(0)
    for _ in range(300):
        schedule = Schedule("wsd", warmup_steps=generator.randrange(30), cooldown=generator.choice([0, 0.1, 0.37, 1]))
        short, long = sorted(generator.randrange(1, 200) for _ in range(2))
        trunk = schedule.trunk(short)
        assert short * (1 - schedule.cooldown) - 2 < trunk <= min(short - 1, schedule.trunk(long))
        assert all(schedule.factor(step, short) == schedule.factor(step, long) for step in range(trunk))
    assert Schedule("linear").trunk(100) == Schedule("cosine").trunk(100) == 0


def test_a_branch_is_the_separate_run(write_study_file, sized, taken, tmp_path):
    study, out, apart = write_study_file(), tmp_path / "ladder", tmp_path / "apart"
    asked = train(study, out, sized(10, 22, 41))
    assert taken == [*range(10), *range(8, 22), *range(17, 41)]
    budgets = Inputs(asked, out / "data").budgets
    assert budgets.spent() == len(taken) * budgets.buy(asked.setups[0], asked.budgets[0]).price.flops
    short, middle, long = (RunFolder(out / cell.folder) for cell in read_manifest(out).cells[1:])
    assert [leg["step"] for leg in long.provenance()["legs"]] == [0, 8, 17]
    assert long.metrics()[:4] == middle.metrics()[:4]  # with their seconds
    assert long.result()["seconds"] > middle.metrics()[3]["seconds"] > short.metrics()[0]["seconds"]
    assert [row["step"] for row in long.metrics() if "validation_loss" in row] == [4, 8, 16, 32, 41]

    taken.clear()
    for steps in (41, 10, 22):
        train(study, apart, sized(steps))
    assert len(taken) == 10 + 22 + 41
    assert len(runs(out)) == 3 and runs(out) == runs(apart)


@pytest.mark.slow
def test_kills_and_widening_change_nothing(write_study_file, sized, taken, tmp_path, monkeypatch):
    study, settings = write_study_file(), sized(10, 22, 41) | {"checkpoint_minutes": 0}
    train(study, tmp_path / "whole", settings)
    whole = runs(tmp_path / "whole")

    class Killed(BaseException):
        pass

    def dying(function, calls):
        def call(*arguments):
            if next(calls):
                raise Killed
            return function(*arguments)

        return call

    # Within the hand-over, before and after the history is copied, and on each side of it.
    places = [(loop, "write_bytes", 0), (Checkpoints, "save", 1), (Trainer, "step", 8), (Trainer, "step", 19)]
    for number, (owner, name, survived) in enumerate(places):
        out = tmp_path / f"killed-{number}"
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(owner, name, dying(getattr(owner, name), iter([False] * survived + [True])))
            train(study, out, settings)
        taken.clear()
        train(study, out, settings)
        assert runs(out) == whole and taken.count(0) == 0

    train(study, tmp_path / "widened", sized(22))
    taken.clear()
    train(study, tmp_path / "widened", settings)
    assert runs(tmp_path / "widened") == whole and taken == [*range(10), *range(8, 41)]


def test_a_second_launch_leaves_a_held_trunk_alone_and_a_held_branch_holds_up_nothing(
    write_study_file, sized, taken, tmp_path
):
    asked, out = design(write_study_file(), sized(10, 22), None, None), tmp_path / "out"
    runner = running._Runner(asked, out)
    runner.prepare()
    short, long = (Work(runner.inputs, slot) for slot in jobs.cells(asked)[1:])
    with RunFolder(out / short.cell.folder).claim(short.pretraining.record), pytest.raises(Busy):
        runner.pretrain(long.slot)
    assert not taken
    with RunFolder(out / long.cell.folder).claim(long.pretraining.record):
        runner.pretrain(short.slot)
    runner.pretrain(long.slot)
    assert taken == [*range(10), *range(22)]


@pytest.mark.parametrize("tuning", [(), (TUNE,), (TUNE, "config.tune_at = 'smallest'")])
def test_a_ladder_stays_in_one_job_and_one_shard(write_study_file, tuning):
    study = write_study_file("config.arms = {'mlm': arm('mlm'), 'rtd': arm('rtd')}", *tuning)
    asked = design(study, WSD | {"budgets": [1e12, 4e12, 2e13]}, None, None)
    trained = [job for job in jobs.cell_jobs(asked) if not job[0].is_control]
    assert [[slot.budget for slot in job] for job in trained] == [[1e12, 4e12, 2e13]] * 6
    assert [len(job) for job in jobs.trial_jobs(asked)] == [[], [3] * 4, [1] * 4][len(tuning)]
    for count in range(1, 8):
        shards = [jobs.shard_cells(asked, (index, count)) for index in range(count)]
        assert Counter(slot for shard in shards for slot in shard) == Counter(jobs.cells(asked))
        assert all(any({*job} <= {*shard} for shard in shards) for job in trained)
        dealt = Counter(
            job for index in range(count) for job in jobs.shard_jobs(asked, "tune-pretrain", (index, count))
        )
        assert dealt == Counter(range(len(jobs.trial_jobs(asked))))


@pytest.mark.slow
@pytest.mark.parametrize(("tune_at", "steps"), [("each", 3 * 24), ("smallest", 2 * 10 + 22 + 24)])
def test_tuned_ladders_spend_what_was_planned(write_study_file, sized, taken, tmp_path, tune_at, steps):
    study = write_study_file("config.tune = {'optimizer.learning_rate': [1e-2, 1e-9]}")
    asked = train(study, tmp_path / "out", sized(10, 22) | {"seeds": [0, 1], "tune_at": tune_at})
    budgets = Inputs(asked, tmp_path / "out/data").budgets
    assert len(taken) == steps == budgets.spent() / budgets.buy(asked.setups[0], asked.budgets[0]).price.flops


@pytest.mark.slow
def test_scores_skip_a_cell_and_missing_weights_are_trained_again(write_study_file, sized, taken, toy, tmp_path):
    study, out = write_study_file(TUNE), tmp_path / "out"
    settings = sized(10, 22) | {"tasks": toy / "tasks/tags"}
    train(study, out, settings)
    before = runs(out)
    scores = {path: path.read_bytes() for path in out.glob("runs/*/*/*/result.json")}
    for folder in [out / "data", *out.glob("runs/*/checkpoints"), *out.glob("runs/*/tokenizer")]:
        shutil.rmtree(folder)
    taken.clear()
    assert isoflop.run(study, out, settings).complete and not taken

    assert isoflop.run(study, out, settings | {"finetune_seeds": [0, 1]}).complete
    winners = {cell.folder.removeprefix("runs/") for cell in read_manifest(out).cells if cell.budget}
    assert {path.parts[-3] for path in out.glob("runs/*/checkpoints/final")} == winners
    assert all(path.read_bytes() == content for path, content in scores.items())

    assert isoflop.run(study, out, settings | {"tasks": [toy / "tasks/tags", toy / "tasks/mood"]}).complete
    assert runs(out) == before


@pytest.mark.slow
def test_further_seeds_rates_and_budgets_compile_and_read_nothing(write_study_file, sized, toy, tmp_path, monkeypatch):
    study, out = write_study_file("config.sweep = {'optimizer.learning_rate': [2e-3, 5e-3]}"), tmp_path / "out"
    asked = design(study, sized(10, 22) | {"seeds": [0, 1], "tasks": toy / "tasks/tags"}, None, None)
    inputs = Inputs(asked, out / "data")
    for stage, indices in {"prepare": [0], "pretrain": [2], "finetune": [0, 2]}.items():  # one control and one ladder
        running.run_jobs(asked, out, stage, indices, inputs)
    for name in ("Corpus", "load_tasks"):
        monkeypatch.delattr(f"isoflop.studies.work.{name}")
    monkeypatch.delattr("isoflop.training.flops.traced_price")
    monkeypatch.delattr("jax._src.compiler.compile_or_get_cached")
    for stage in ("pretrain", "finetune"):
        running.run_jobs(asked, out, stage, range(6), inputs)
    assert [run.state for run in isoflop.status(out)] == ["finished"] * 10
