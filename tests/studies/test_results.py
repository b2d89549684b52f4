import json
import shutil

import numpy as np
import pytest

from isoflop.errors import UserError
from isoflop.studies.results import read_results


def test_scores_and_spreads_match_array_arithmetic(synthetic_study):
    values = np.random.default_rng(0).uniform(size=(3, 2, 4))  # seed, task, fine-tuning seed
    study = synthetic_study(
        lambda arm, budget, seed, task, repeat: values[seed, int(task), repeat], arms=["mlm"], tasks="01", finetunes=4
    )
    results = read_results(study)
    group, tasks = results.pretrained[0], results.manifest.tasks
    assert list(group.scores(tasks).values()) == pytest.approx(values.mean(axis=(1, 2)))
    assert group.finetune_deviation(tasks) == pytest.approx(np.sqrt(values.mean(axis=1).var(axis=1, ddof=1).mean()))


def test_a_seed_lacking_a_task_has_no_score_and_tasks_weigh_equally(synthetic_study, edit_json):
    study = synthetic_study(lambda *key: {"a": 0.2, "b": 0.8}[key[3]], tasks="ab", finetunes=2)
    shutil.rmtree(study / "1-0-0/0-0")
    edit_json(study / "1-0-1/1-0/result.json", state="diverged")
    edit_json(study / "1-0-1/1-1/result.json", metrics={"accuracy": float("nan")})
    results = read_results(study)
    assert results.pretrained[0].scores(results.manifest.tasks) == {0: 0.5, 2: 0.5}
    shortfalls = [(cell.seed, task, state) for cell, task, state in results.shortfalls()]
    assert shortfalls == [(0, "a", "pending"), (1, "b", "diverged"), (1, "b", "unscored")]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("2-0-1/provenance.json", {"corpus": "other"}, "2-0-1.*corpus"),
        ("0-0-0/0-0/provenance.json", {"task": "other"}, "data for task 'pos'"),
        ("2-0-1/result.json", {"flops": 0.989e13}, "'rtd'.*more than 1% apart"),
        ("2-0-1/result.json", {"convention": "electra"}, "convention"),
    ],
)
def test_unlike_runs_are_refused(synthetic_study, edit_json, file, change, message):
    study = synthetic_study()
    edit_json(study / file, **change)
    with pytest.raises(UserError, match=message):
        read_results(study)


@pytest.mark.parametrize("change", [{"corpus": "other"}, {"flops": 0.9e13}])
def test_unlike_plans_are_refused(synthetic_study, edit_json, change):
    study = synthetic_study()
    shutil.rmtree(study / "2-0-2")
    *cells, last = json.loads((study / "study.json").read_text())["cells"]
    edit_json(study / "study.json", cells=[*cells, last | change])
    with pytest.raises(UserError, match="Cannot compare"):
        read_results(study)


def test_a_long_curve_is_thinned_but_keeps_its_ends_and_validations(synthetic_study):
    study = synthetic_study()
    rows = [{"step": step} | ({"validation_loss": 1} if step == 778 else {}) for step in range(1, 5001)]
    (study / "1-0-0/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 50')
    steps = [row["step"] for row in read_results(study).pretrained[0].cells[0].curve]
    assert len(steps) <= 202 and {1, 778, 5000} <= set(steps) and steps == sorted(steps)


def test_rounding_and_divergence_are_not_unequal_budgets(synthetic_study, edit_json):
    study = synthetic_study()
    edit_json(study / "1-0-0/result.json", flops=0.991e13)
    edit_json(study / "2-0-0/result.json", flops=1e11, state="diverged")
    assert [state for _, _, state in read_results(study).shortfalls()] == ["diverged", "skipped"]
