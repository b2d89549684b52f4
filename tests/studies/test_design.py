import pytest

import isoflop
from isoflop.errors import UserError
from isoflop.studies.design import design
from isoflop.tasks.sources import load_tasks


def test_an_override_replaces_a_size_in_another_unit(write_study_file, toy):
    study = write_study_file("config.steps, config.finetune.steps = 7, 150", "config.finetune.tagging.steps = 9")
    asked = design(study, {"budgets": "1e12", "finetune.epochs": "5"}, None, None)
    assert asked.budgets == (1e12,)
    configs = map(asked.setups[0].finetune_config, load_tasks([toy / "tasks/mood", toy / "tasks/tags"]))
    assert [(config.epochs, config.steps) for config in configs] == [(5, None), (None, 9)]


def test_a_parameter_takes_the_type_of_its_default(write_study_file):
    study = write_study_file("config.steps = 100 if long else 10", "config.optimizer.schedule.kind = 'cosine'")
    config = design(study, {"long": "false"}, None, None).arms["mlm"].config
    assert (config.steps, config.optimizer.schedule.kind) == (10, "cosine")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.model.layers = 4", r"study\.py, line 6: AttributeError"),
        ("config.seeds = [", "SyntaxError"),
        ("config.arms = [arm('mlm')]", "no named arms"),
        ("config.arms = {'mlm': arm(dict)}", "is not an objective"),
        ("config.tasks = ['glue/sst3']", "Did you mean 'sst2'"),
    ],
)
def test_a_mistake_in_the_file_gets_one_message(write_study_file, line, message):
    with pytest.raises(UserError, match=message):
        isoflop.plan(write_study_file("config.budgets = [1e12]", line))


def test_a_plan_needs_the_data_that_it_is_given(write_study_file):
    with pytest.raises(UserError, match="nowhere does not exist"):
        isoflop.plan(write_study_file("config.budgets = [1e12]"), corpus=["nowhere"])
