import ast
import json
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import isoflop
from isoflop.cli.main import main
from isoflop.errors import UserError
from isoflop.files import read_json, write_json
from isoflop.runs.folder import RunFolder
from isoflop.studies.bundle_privacy import Scrubber
from isoflop.studies.manifest import read_manifest, write_manifest
from isoflop.studies.results import read_results
from isoflop.training.loading import fingerprint

USER, HOST, PLACE = "zelphine", "quokka7", "telltale"


@pytest.fixture(autouse=True)
def names(monkeypatch, tmp_path):  # pytest's folder is named after the real user
    monkeypatch.setenv("LOGNAME", USER)
    monkeypatch.setattr("platform.node", lambda: HOST)


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr("isoflop.studies.report.draw_figures", lambda *_: {})


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tables(folder):
    return {name: text for name, text in files(folder / "report").items() if name.endswith((".csv", ".md", ".tex"))}


def leaks(folder, *words):
    everything = {name: (name.encode() + content).lower() for name, content in files(folder).items()}
    return [(name, word) for name, text in everything.items() for word in words if word.encode() in text]


def keep_cells(study, keep):
    manifest = read_manifest(study)
    write_manifest(study, replace(manifest, cells=tuple(filter(keep, manifest.cells))))


def test_tables_and_status_are_rebuilt_from_the_bundle_alone_without_jax(synthetic_study, tmp_path, edit_json):
    study, out = synthetic_study(), tmp_path / "bundle"
    (study / "2-0-2/result.json").unlink()
    shutil.rmtree(study / "2-0-2/0-0")
    shutil.rmtree(study / "2-0-1/0-0")
    (study / "2-0-1/result.json").unlink()
    edit_json(study / "2-0-1/provenance.json", waiting=True)
    made = isoflop.bundle(study, out)
    assert (made.runs, made.complete) == (11, False)
    assert [run.state for run in isoflop.status(out)[-3:]] == ["finished", "pending", "interrupted"]
    assert isoflop.status(out) == isoflop.status(study)
    assert read_results(out).cells == read_results(study).cells
    assert read_results(out).cells[3].device_hours == 0.01
    published = tables(out)
    shutil.rmtree(study)
    shutil.rmtree(out / "report")
    code = "import sys, isoflop; isoflop.report('.'); isoflop.status('.'); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=out, check=True)
    assert tables(out) == published and {"results.csv", "table.tex", "report.md"} <= published.keys()


def test_a_large_study_is_few_files_and_restoring_it_changes_none(synthetic_study, tmp_path, undrawn):
    generator, out = random.Random(0), tmp_path / "bundle"
    study = synthetic_study(lambda *_: generator.random(), budgets=(1e13, 4e13), seeds=10)
    rows = ({"step": step, "flops": step, "loss": generator.random(), "seconds": step} for step in range(1, 5000))
    (study / "1-0-0/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    isoflop.bundle(study, out)
    isoflop.report(study)
    assert tables(out) == tables(study)
    before = files(out)
    assert len(before) < 12 and len(before["curves.jsonl"]) < 40_000
    assert isoflop.restore(out, tmp_path / "restored") == 90
    assert isoflop.restore(out, tmp_path / "restored") == 0
    isoflop.bundle(tmp_path / "restored", out)
    assert files(out) == before


@pytest.mark.parametrize("seed", range(3))
def test_parts_in_any_order_add_up_to_the_whole(synthetic_study, tmp_path, undrawn, seed):
    generator, out = random.Random(seed), tmp_path / "bundle"
    study = synthetic_study(lambda *_: generator.random(), tasks=("pos", "ner"))
    for index in generator.sample(range(3), 3):
        part = shutil.copytree(study, tmp_path / f"part{index}")
        keep_cells(part, lambda cell, index=index: cell.seed >= index)
        for folder in part.glob(f"?-?-[!{index}]"):  # planned there, but not run
            shutil.rmtree(folder)
        made = isoflop.bundle(part, out)
    isoflop.report(study)
    assert made.complete
    assert sorted(tables(out)["results.csv"].splitlines()) == sorted(tables(study)["results.csv"].splitlines())


def test_tasks_are_kept_and_renamed_cells_are_not_doubled(synthetic_study, tmp_path, undrawn):
    study, out = synthetic_study(tasks=("pos", "ner")), tmp_path / "bundle"
    isoflop.bundle(study, out)
    before, whole = files(out), read_manifest(study)
    cells = tuple(replace(cell, finetunes=cell.finetunes[:1]) for cell in whole.cells)
    write_manifest(study, replace(whole, tasks=whole.tasks[:1], cells=cells))
    isoflop.bundle(study, out)
    assert files(out) == before
    cells = tuple(
        replace(cell, qualifier="batch=8", swept={"batch": 8}) if cell.budget else cell for cell in whole.cells
    )
    write_manifest(study, replace(whole, cells=cells))
    isoflop.bundle(study, out)
    assert read_results(out).manifest.cells == cells


def test_nothing_is_overwritten(synthetic_study, tmp_path, undrawn):
    study, out = synthetic_study(), tmp_path / "bundle"
    isoflop.bundle(study, out)
    before, whole = files(tmp_path), read_manifest(study)
    for call in (lambda: isoflop.bundle(study, study), lambda: isoflop.bundle(study, tmp_path)):
        with pytest.raises(UserError, match="already holds other files"):
            call()
    with pytest.raises(UserError, match="already holds other files"):
        isoflop.restore(out, out)
    with pytest.raises(UserError, match="not a bundle"):
        isoflop.restore(study, out)
    last = whole.cells[-1]
    for change, reason in [
        ({"name": "other"}, "holds a study with the name demo"),
        ({"cells": (replace(last, folder="other"),)}, "rtd 1e13 seed 2 from other settings"),
        ({"cells": (replace(last, finetunes=(replace(last.finetunes[0], folder="other"),)),)}, "other settings"),
        ({"cells": (replace(last, seed=3, folder="other", finetunes=(), corpus="other"),)}, "differ in their corpus"),
    ]:
        write_manifest(study, replace(whole, **change))
        with pytest.raises(UserError, match=reason):
            isoflop.bundle(study, out)
    write_manifest(study, whole)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("run", "change", "tuned", "is_refused"),
    [
        ("1-0-1", {"seed": 1, "steps": 400}, {}, False),
        ("1-0-1/0-0", {"seed": 1000, "start": "other"}, {}, False),
        ("1-0-1", {"optimizer": {"learning_rate": 0.1}}, {}, True),
        ("1-1-0", {"optimizer": {"learning_rate": 0.1}}, {}, True),
        ("1-0-1", {"start": "other"}, {}, True),
        ("1-0-1/0-0", {"steps": 400}, {}, True),
        ("0-0-1/0-0", {"batch": 4}, {}, True),
        ("1-0-1", {}, {"batch": 4}, True),
    ],
)
def test_other_seeds_and_budgets_need_the_same_recipe(
    synthetic_study, tmp_path, undrawn, edit_json, run, change, tuned, is_refused
):
    study, out = synthetic_study(budgets=(1e13, 4e13), seeds=2), tmp_path / "bundle"
    whole = read_manifest(study)
    keep_cells(study, lambda cell: cell.folder.endswith("-0-0"))
    isoflop.bundle(study, out)
    before = files(out)
    later = tuple(replace(cell, tuned=tuned) for cell in whole.cells if cell.folder[1:] == run[1:5])
    write_manifest(study, replace(whole, cells=later))
    edit_json(study / run / "config.json", **change)
    assert main(["bundle", str(study), "--out", str(out)]) == 2 * is_refused
    assert (files(out) == before) == is_refused


def test_naming_the_study_keeps_the_bundles_overrides(synthetic_study, tmp_path, undrawn):
    study, out, source = synthetic_study(), tmp_path / "bundle", {"file": "demo.py", "overrides": {"batch": "8"}}
    (tmp_path / "demo.py").write_text("# edited\n")
    write_json(study / "source.json", source)
    isoflop.bundle(study, out)
    (study / "source.json").unlink()
    isoflop.bundle(study, out, study=tmp_path / "demo.py")
    assert read_json(out / "bundle.json")["source"] == source and (out / "demo.py").read_text() == "# edited\n"


def test_begun_runs_are_restored_unless_they_are_running_or_their_weights_are_needed(
    synthetic_study, tmp_path, undrawn, edit_json
):
    study = synthetic_study()
    shutil.rmtree(study / "2-0-0/0-0")
    edit_json(study / "1-0-0/0-0/config.json", labels=["withheld in the bundle"])
    out, before = isoflop.bundle(study, tmp_path / "bundle").folder, read_results(study).cells
    runs = [RunFolder(study / name) for name in ("1-0-0", "1-0-0/0-0", "1-0-1", "1-0-2", "2-0-0")]
    for run in runs:
        (run.path / "result.json").unlink()
        (run.checkpoints / "50").mkdir(parents=True)
    runs[0].log.rewind(50)
    edit_json(study / "1-0-1/provenance.json", waiting=True)
    with runs[3].claim(runs[3].config()):
        assert isoflop.restore(out, study) == 3
    assert [(bool(run.result()), run.saved_steps()) for run in runs] == 3 * [(True, [])] + 2 * [(False, [50])]
    assert read_results(study).cells[:5] == before[:5]


def test_shards_restore_each_run_once(synthetic_study, tmp_path, undrawn):
    out = isoflop.bundle(synthetic_study(), tmp_path / "bundle").folder
    with ThreadPoolExecutor() as pool:
        assert sum(pool.map(isoflop.restore, 3 * [out], 3 * [tmp_path / "restored"])) == 15
    assert read_results(tmp_path / "restored").cells == read_results(out).cells


def test_another_studys_bundle_is_refused_first(synthetic_study, tmp_path, undrawn):
    out = isoflop.bundle(synthetic_study(), tmp_path / "bundle").folder
    with pytest.raises(UserError, match="holds the study demo, not quickstart"):
        isoflop.run("quickstart", tmp_path / "out", from_bundle=out)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [None, "local"])
def test_the_source_is_recorded_between_the_checks_and_training(
    toy, tiny, write_study_file, tmp_path, monkeypatch, launcher
):
    file, out, seen = write_study_file(), tmp_path / "out", []

    def look(*_):
        seen.append(read_json(out / "source.json"))
        raise InterruptedError

    monkeypatch.setattr("isoflop.studies.running._finish", look)
    monkeypatch.setattr("isoflop.studies.launchers.local._rounds", look)
    with pytest.raises(InterruptedError):
        isoflop.run(file, out, tiny | {"steps": 10, "seeds": [3]}, toy / "corpus.txt", launcher=launcher)
    with pytest.raises(UserError, match="missing"):
        isoflop.run(file, out, tiny | {"steps": 20}, tmp_path / "missing.txt")
    assert (seen[0]["overrides"]["seeds"], seen[0]["text"]) == ("3", file.read_text())
    assert seen == [read_json(out / "source.json")]


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("runs.jsonl", '"1-0-0"', '"../escaped"'),
        ("runs.jsonl", '"1-0-0"', '"TMP/escaped"'),
        ("bundle.json", '"1-0-0/0-0"', '"1-0-0/../../escaped"'),
        ("runs.jsonl", '"finished"', "[]"),
        ("runs.jsonl", "\n", "\n<<<<<<< HEAD\n"),
        ("curves.jsonl", "[[10,", '[["ten",'),
        ("bundle.json", '"arm"', '"leg"'),
        ("bundle.json", '"version": 1', '"version": 99'),
    ],
)
def test_a_bad_bundle_is_refused_before_anything_is_written(synthetic_study, tmp_path, undrawn, file, old, new):
    out = isoflop.bundle(synthetic_study(), tmp_path / "bundle").folder
    (out / file).write_text((out / file).read_text().replace(old, new.replace("TMP", str(tmp_path)), 1))
    for call in (isoflop.report, isoflop.status, lambda out: isoflop.restore(out, tmp_path / "restored")):
        with pytest.raises(UserError, match=r"damaged|version 99"):
            call(out)
    assert {path.name for path in tmp_path.iterdir()} == {"study", "bundle"}


def test_a_bundle_is_not_executed_and_its_links_are_not_followed(synthetic_study, tmp_path, undrawn):
    (tmp_path / "demo.py").write_text("raise SystemExit('executed')\n")
    out = isoflop.bundle(synthetic_study(), tmp_path / "bundle", study=tmp_path / "demo.py").folder
    assert (out / "demo.py").read_text() == "raise SystemExit('executed')\n"
    assert isoflop.report(out).complete and isoflop.restore(out, tmp_path / "restored") == 15
    (out / "report").rename(tmp_path / "elsewhere")
    (out / "report").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(UserError, match="is a link"):
        isoflop.report(out)


def test_swept_paths_stay_apart_and_private_settings_are_withheld(synthetic_study, tmp_path, undrawn, edit_json):
    study = synthetic_study()
    manifest, paths = read_manifest(study), {"mlm": f"/{PLACE}/a b/wiki", "rtd": f"gs://{PLACE}/{USER}/wiki"}
    cells = [
        replace(cell, arm=f"{USER}-mlm", qualifier=f"corpus={path}", swept={"corpus": path}) if path else cell
        for cell in manifest.cells
        for path in [paths.get(cell.arm)]
    ]
    write_manifest(study, replace(manifest, cells=tuple(cells)))
    edit_json(study / "1-0-0/config.json", objective={"table": f"/{PLACE}/table"}, labels=[PLACE], templates=[PLACE])
    (study / "1-0-0/0-0/predictions.jsonl").write_text(PLACE)
    out = isoflop.bundle(study, tmp_path / "bundle").folder
    assert not leaks(out, PLACE, USER)
    names = [group.name for group in read_results(out).pretrained]
    assert names == ["user-mlm (corpus=.../wiki)", "user-mlm (corpus=.../wiki-2)"]
    isoflop.restore(out, tmp_path / "restored")
    restored, config = RunFolder(tmp_path / "restored/1-0-0"), RunFolder(study / "1-0-0").config()
    restored.require_same(config)
    with pytest.raises(UserError, match="steps was 100"):
        restored.require_same(config | {"steps": 7})


@pytest.mark.parametrize(
    "private",
    [
        '"/telltale"',
        "'/data/a telltale/the telltale/'",
        '"/data/o\'telltale (old)/x:0.7"',
        'Path("~telltale/x") / "zelphine"',
        '["../telltale", "./telltale/x"]',
        'f"/telltale/{name}/telltale"',
        '"gs://telltale/x"',
        '"git@telltale.org:telltale/x.git"',
        '"https://telltale:telltale@example.org/telltale"',
        '"telltale:/x/telltale", "telltale:8476", "10.77.77.77"',
        '"-I/home/telltale"',
        "zelphine_rate  # by Zelphine <z@telltale.org> on quokka7.telltale.org, in /x/telltale",
        '"""It\'s in\n/x/telltale\n"""',
    ],
)
def test_places_and_names_are_taken_out_of_code(private):
    scrubbed = Scrubber().code(f"value = {private}\n")
    assert not any(word in scrubbed.lower() for word in (PLACE, USER, HOST, "77"))
    assert ast.parse(scrubbed) and Scrubber().code(scrubbed) == scrubbed


def test_public_names_operators_and_common_words_stay(monkeypatch):
    monkeypatch.setenv("LOGNAME", "root")
    monkeypatch.setattr("platform.node", lambda: "cpu")
    code = """x = a /b + a@b, "glue/sst2", "hf://datasets/a/b@main", "org/a-b@main", "corpus/:0.7", "</s>", "/", "cpu"
y = f"{root}/corpus"  # 1/3 of a / b, as in https://arxiv.org/abs/2003.10555
"""
    assert Scrubber().code(code) == code


@pytest.mark.slow
def test_a_trained_study_is_published_and_resumed_elsewhere(toy, tiny, write_study_file, tmp_path, undrawn):
    here, there, out = tmp_path / PLACE, tmp_path / "there", tmp_path / "bundle"
    for machine in (here, there):
        shutil.copytree(toy, machine)
    tune = "config.tune = {'optimizer.learning_rate': [1e-2, 1e9]}"
    file = write_study_file(f"config.corpus = '{here}/corpus.txt'  # {USER} on {HOST}", tune)
    settings = tiny | {"steps": 10, "finetune.steps": 10, "finetune.batch": 8, "finetune.length": 16, "validations": 1}
    isoflop.run(file, here / "out", settings | {"seeds": [0]}, tasks=here / "tasks/tags")
    isoflop.bundle(here / "out", out)
    assert tables(out) == tables(here / "out")
    assert not leaks(out, "shines", "noun")
    isoflop.bundle(here / "out", out, weights=True)
    assert not leaks(out, PLACE, USER, HOST, str(tmp_path).lower())
    trained = read_manifest(here / "out").cells[-1].folder
    assert fingerprint(isoflop.load(out / trained)) == fingerprint(isoflop.load(here / "out" / trained))

    before = {name: text for name, text in files(here / "out").items() if name.endswith("result.json")}
    shutil.rmtree(here)
    recorded = json.loads((out / "bundle.json").read_text())["source"]["overrides"] | {"seeds": "0,1"}
    data = ["--corpus", there / "corpus.txt", "--tasks", there / "tasks/tags"]
    command = ["run", out / "study.py", "--from", out, "--out", there / "out", *data]
    assert main([*map(str, command), *(f"{key}={value}" for key, value in recorded.items())]) == 0
    assert before.items() < files(there / "out").items()
    [new] = (there / "out").glob("runs/*/checkpoints/final")
    assert "seed1" in str(new)
    assert isoflop.bundle(there / "out", out).runs == len(before) + 3
    assert tables(out) == tables(there / "out")
