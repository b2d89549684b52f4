"""What a sweep and a tuning grid ask for, and how that is cut into jobs. Nothing is trained."""

import random
from collections import Counter

import pytest

import isoflop
from isoflop.errors import UserError
from isoflop.studies import jobs
from isoflop.studies.design import design

TWO_ARMS = "config.arms = {'mlm': arm('mlm'), 'rtd': arm('rtd')}"


@pytest.fixture
def designed(write_study_file):
    def call(*lines, corpus=None, **overrides):
        study = write_study_file("config.budgets, config.tasks = [1e12], ['glue/rte']", *lines)
        return design(study, overrides, corpus, None)

    return call


def names(asked):
    return [variant.name for variant in asked.variants]


def test_a_setting_is_swept_only_for_the_arms_that_have_it(designed):
    asked = designed(TWO_ARMS, "config.sweep = {'objective': {'generator_width': [0.25, 1]}}")
    assert names(asked) == ["control", "mlm", "rtd (generator_width=0.25)", "rtd (generator_width=1)"]
    assert [each.config.objective.generator_width for each in list(asked.arms.values())[1:]] == [0.25, 1.0]


def test_a_list_fills_in_what_a_point_leaves_out(designed):
    asked = designed("config.sweep = [{}, {'batch': 64}, {'objective.mask_rate': 0.15}, {'batch': 32}]")
    assert [list(variant.swept.values()) for variant in asked.trained] == [[32, 0.3], [64, 0.3], [32, 0.15]]


def test_the_command_line_adds_replaces_fixes_and_drops_axes(designed):
    grid = "config.sweep = {'batch': [8, 16]}"
    assert names(designed(grid, **{"sweep.batch": "4"})) == ["control", "mlm (batch=4)"]
    assert len(designed(grid, **{"sweep.length": "16,32,64"}).trained) == 6
    assert designed(grid, batch="4").arms["mlm"].config.batch == 4
    assert names(designed(grid, sweep="none")) == ["control", "mlm"]
    assert names(designed("config.sweep = {'corpus': ['a', 'b']}", corpus=["c"])) == ["control", "mlm"]


def test_each_distinct_model_has_a_control(designed):
    arms = "config.arms = {'a': arm('mlm'), 'b': arm('rtd'), 'c': arm('causal_lm', {'model': 'llama-tiny'})}"
    assert [variant.control for variant in designed(arms).trained] == ["a", "a", "c"]
    asked = designed(TWO_ARMS, "config.sweep = {'model': ['modern-micro', 'modern-tiny'], 'batch': [8, 16]}")
    assert names(asked)[:3] == [
        "control (model=modern-micro)", "control (model=modern-tiny)", "mlm (model=modern-micro, batch=8)"
    ]  # fmt: skip


def test_every_arm_gets_the_same_search_and_the_control_its_fine_tuning_part(designed):
    asked = designed(TWO_ARMS, "config.tune = {'optimizer.learning_rate': [1, 2, 3], 'finetune.warmup': [0, 0.5]}")
    control, mlm, rtd = ([setup.tuned for setup in variant.setups] for variant in asked.variants)
    assert mlm == rtd and len(mlm) == 6
    assert control == [{"finetune.warmup": 0}, {"finetune.warmup": 0.5}]
    assert [(stage.name, stage.jobs) for stage in jobs.stages(asked)] == [
        ("prepare", 1), ("tune-pretrain", 8), ("tune-finetune", 8), ("pretrain", 9), ("finetune", 9), ("report", 1)
    ]  # fmt: skip


def test_without_tasks_the_control_has_no_search(designed):
    asked = designed("config.tasks, config.tune = [], {'model.dropout': [0, 0.1]}")
    assert [slot.variant.arm for slot in jobs.trials(asked, jobs.cells(asked))] == ["mlm", "mlm"]


def test_arms_with_the_same_settings_share_their_runs(designed):
    asked = designed("config.arms = {'a': arm('mlm'), 'b': arm('mlm', {'objective.mask_rate': 0.3})}")
    assert len(jobs.pretrainings(asked, jobs.cells(asked))) == 3
    assert set(asked.owners.values()) == {"a"}


@pytest.mark.parametrize(("tune_at", "runs", "flops"), [("each", 16, 8 * 5e9), ("smallest", 12, 8e9 + 4 * 4e9)])
def test_the_plan_counts_sweeps_and_trials(write_study_file, tiny, tune_at, runs, flops):
    lines = ["config.sweep = {'optimizer.schedule.warmup': [0, 0.1]}", "config.seeds = [0, 1]"]
    study = write_study_file(*lines, "config.tune = {'optimizer.learning_rate': [1, 2, 3]}")
    planned = isoflop.plan(study, tiny | {"budgets": "1e9,4e9", "tune_at": tune_at})
    assert (len(planned.runs), planned.pretraining_runs) == (4, runs)
    assert planned.total_flops == pytest.approx(flops, rel=0.01)
    assert all(run.memory_bytes >= run.state_bytes >= 12 * run.trained_parameters for run in planned.runs)


@pytest.mark.parametrize("seed", range(8))
def test_shards_part_the_work_evenly_and_repeat_none(designed, seed):
    generator = random.Random(seed)
    axes = {
        "sweep.batch": "8,16,32",
        "sweep.finetune.batch": "8,16",
        "tune.optimizer.learning_rate": "1,2",
        "tune.finetune.warmup": "0,1",
        "budgets": "1e12,2e12,8e12",
        "tune_at": "smallest",
    }
    asked = designed(TWO_ARMS, **{key: value for key, value in axes.items() if generator.random() < 0.6})
    count = generator.randint(2, 5)
    shards = [jobs.shard_cells(asked, (index, count)) for index in range(count)]
    assert Counter(slot for shard in shards for slot in shard) == Counter(jobs.cells(asked))
    loads = [sum(slot.budget for slot in jobs.pretrainings(asked, shard)) for shard in shards]
    assert sum(loads) == sum(slot.budget for slot in jobs.pretrainings(asked, jobs.cells(asked)))
    heaviest_search = 4 * asked.budgets[0] + 3 * sum(asked.budgets)
    assert max(loads) - min(loads) <= (heaviest_search if len(asked.setups) > len(asked.trained) else asked.budgets[-1])
    for stage in jobs.stages(asked)[1:-1]:
        dealt = [job for index in range(count) for job in jobs.shard_jobs(asked, stage.name, (index, count))]
        assert sorted(dealt) == list(range(stage.jobs))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.sweep = {'objective.mask_rat': [0.1]}", "Did you mean 'objective.mask_rate'"),
        ("config.sweep = {'objective.mask_rate': [0.1, 7]}", "mask_rate"),
        ("config.sweep = {'batch': []}", "has no values"),
        ("config.sweep = {'seeds': [0, 1]}", "List them in seeds"),
        ("config.sweep = {'arms.mln.batch': [8]}", "Did you mean 'mlm'"),
        ("config.sweep = [8, 16]", "must be a grid"),
        ("config.sweep = {'steps': [8, 16]}", "Keep one"),
        ("config.sweep = {'batch': range(1, 10**6), 'length': range(1, 10**6)}", "the limit is 10,000"),
        ("config.sweep = config.tune = {'batch': [8, 16]}", "both swept and tuned"),
        ("config.sweep, config.arms = {'batch': [8]}, {'a': arm('mlm', {'batch': 4})}", "sets it itself"),
        ("config.tune, config.tasks = {'objective.mask_rate': [0.1, 0.2]}, []", "validation loss"),
        ("config.tune_at = 'largest'", "one of each, smallest"),
    ],
)
def test_a_mistake_gets_one_message(designed, line, message):
    with pytest.raises(UserError, match=message):
        designed(line)
