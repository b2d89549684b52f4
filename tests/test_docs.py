"""The manual's examples."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from rich.console import Console

import isoflop
from isoflop.cli.main import main, parse
from isoflop.studies.manifest import format_flops
from isoflop.tasks.sources import load_task
from isoflop.training.memory import Memory

DOCS = Path(__file__).parents[1] / "docs"
PAGES = ["../README.md", *sorted(path.name for path in DOCS.glob("*.md"))]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    return [text for name, text in found if name == language]


def example(page, index=0):
    return blocks(page, "python")[index]


def commands(text):
    """The arguments of each call of isoflop in some lines of shell, also where it is quoted for another command."""
    for line in text.replace("\\\n", " ").splitlines():
        if call := re.search(r"^(?:\w+=\S+ )*isoflop (.*)|'isoflop (.*)'", line.strip()):
            arguments = re.sub(r"\[(--[\w-]+)\]| > \S+", r" \1", call[1] or call[2])  # optional flags, redirections
            yield shlex.split(arguments, comments=True)


def all_commands():
    for page in PAGES:
        # Between backticks, a shorter one only names a command.
        inline = re.findall(r"`(isoflop(?: [^`\s]+){3,})`", (DOCS / page).read_text())
        for text in (*blocks(page, "sh"), *blocks(page, ""), *inline):
            for arguments in commands(text):
                yield pytest.param(arguments, id=f"{Path(page).stem}-{arguments[0]}")


@pytest.fixture
def here(toy, tmp_path, monkeypatch):
    """A working folder with the `corpus/` and `tasks/` that examples name."""
    shutil.copytree(toy / "tasks", tmp_path / "tasks")
    (tmp_path / "corpus").mkdir()
    shutil.copy(toy / "corpus.txt", tmp_path / "corpus")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def uncompiled(monkeypatch):
    """Compiling a full-sized step for its memory takes a minute, and other tests cover it."""
    monkeypatch.setattr("isoflop.studies.planning.plan_memory", lambda *_: Memory(0, 0, 1, 1, 1))


@pytest.mark.parametrize("arguments", list(all_commands()))
def test_a_command_is_parsed(arguments):
    assert parse(arguments).call.__name__ == arguments[0].replace("-", "_")


def test_commands_are_found_in_every_form():
    shell = "A=1 isoflop a \\\n  [--b] 'c d' > e  # f\nmake test\nssh --command 'isoflop g h=i'"
    assert list(commands(shell)) == [["a", "--b", "c d"], ["g", "h=i"]]


def test_no_python_example_lacks_a_test():
    """Those of objectives.md are in objectives/test_manual.py, and the others here."""
    tested = {"studies.md": 3, "objectives.md": 2}
    tested |= dict.fromkeys(["python.md", "tasks.md", "finetuning.md", "generation.md", "huggingface.md"], 1)
    assert {page: count for page in PAGES if (count := len(blocks(page, "python")))} == tested


def test_the_study_example_is_planned(tmp_path, uncompiled, capsys):
    (tmp_path / "study.py").write_text(example("studies.md"))
    planned = isoflop.plan(tmp_path / "study.py")
    assert [(run.arm, run.budget) for run in planned.runs] == [
        (arm, budget) for budget in (1e16, 4e16) for arm in ("mlm", "mlm-15", "rtd")
    ]
    assert all(0.99 * run.budget < run.flops <= run.budget for run in planned.runs)
    assert planned.differences["objective.mask_rate"] == {"mlm": 0.3, "mlm-15": 0.15, "rtd": 0.3}
    Console(width=80).print(planned)
    assert re.search(r"objective.mask_rate +0.3 +0.15 +0.3", capsys.readouterr().out)


def test_the_ladder_example_costs_what_the_manual_says(tmp_path, uncompiled):
    (tmp_path / "study.py").write_text(example("studies.md", 1))
    planned = isoflop.plan(tmp_path / "study.py", {"seeds": [0]})
    assert planned.total_flops / 2 == pytest.approx(1.7e13, rel=0.01)
    assert sum(run.flops for run in planned.runs) / 2 == pytest.approx(2.1e13, rel=0.01)


def test_the_budget_that_a_refusal_names_is_accepted(tmp_path, uncompiled):
    (tmp_path / "study.py").write_text(example("studies.md", 1))
    with pytest.raises(isoflop.UserError, match="over 1% apart") as refusal:
        isoflop.plan(tmp_path / "study.py", {"steps": 100})
    budget = float(re.search(r"any budget from (\S+) ", str(refusal.value))[1])
    assert min(run.steps for run in isoflop.plan(tmp_path / "study.py", {"budgets": [budget]}).runs) in (100, 101)


def test_the_sweep_example_is_planned(tmp_path, uncompiled):
    (tmp_path / "study.py").write_text(example("studies.md", 2))
    planned = isoflop.plan(tmp_path / "study.py")
    assert (len(planned.runs), planned.trials, planned.pretraining_runs) == (12, 18, 12 * 3 + 6 * 2)


@pytest.mark.slow
def test_the_python_example_runs(here, capsys):
    exec(example("python.md"), {})
    assert re.search(r"\[\[Candidate\(token='(film|book|play|song|tale)'", capsys.readouterr().out)
    assert (here / "exported/model.safetensors").is_file()


@pytest.mark.slow
def test_the_gpu_ladder_costs_what_the_manual_says(uncompiled, capsys):
    page = (DOCS / "paper.md").read_text()
    command = re.search(r"^isoflop plan mlm_vs_electra size=gpu(.*\\\n)*.*", page, re.MULTILINE)[0]
    main([word for word in command.split()[1:] if word not in ("\\", "--corpus", "corpus/")] + ["--json"])
    planned = json.loads(capsys.readouterr().out)
    assert planned["tasks"] == ["cola", "sst2", "mrpc", "stsb", "rte"]
    assert f"{planned['pretraining_runs']} pre-training runs and {format_flops(planned['total_flops'])} FLOPs" in page


def write_reviews(path):
    rows = [f"a {word} film number {n},{stars}\n" for n in range(20) for word, stars in (("bad", 1), ("good", 5))]
    Path(path).write_text("body,stars\n" + "".join(rows))


def test_the_task_example_is_read(here):
    write_reviews("reviews.csv")
    config = isoflop.study("modern-micro")
    exec(example("tasks.md"), {"isoflop": isoflop, "config": config})
    assert load_task(config.tasks[1]).kind == "similarity"


def test_the_mixture_example_is_read(here):
    shutil.copytree("tasks/mood", "glue/sst2")
    Path("multi30k").mkdir()
    for split in ("train", "val"):
        Path(f"multi30k/{split}.en").write_text("a dog runs\na cat sits\n")
        Path(f"multi30k/{split}.de").write_text("ein Hund rennt\neine Katze sitzt\n")
    Path("mixture.toml").write_text(blocks("tasks.md", "toml")[0])
    mixed = repr(load_task("mixture.toml"))
    assert "The sentiment is" in mixed
    assert "translate English to German: a dog runs" in mixed


@pytest.mark.slow
def test_the_slurm_example_writes_its_scripts(here, capsys):
    Path("study.py").write_text(example("studies.md", 1))
    (arguments,) = (each for text in blocks("clusters.md", "sh") for each in commands(text) if "slurm" in each)
    assert main([*arguments, "--out", "out", "--tasks", "tasks/mood", "--dry-run", "--json"]) == 0
    scripts = str(json.loads(capsys.readouterr().out)["scripts"])
    assert [part for part in ("module load cuda", "partition=gpu", "partition=cpu", "%16") if part not in scripts] == []


@pytest.mark.hub
def test_the_data_commands_run(here):
    assert [main(arguments) for arguments in commands(blocks("data.md", "sh")[0])] == [0, 0, 0]
    assert (here / "store/train.tokens.bin").stat().st_size > 0


@pytest.mark.hub
def test_the_generation_example_runs(capsys):
    exec(example("generation.md"), {})
    assert capsys.readouterr().out.startswith("Le livre est sur la table")


@pytest.mark.hub
def test_the_hugging_face_example_runs(here):
    exec(example("huggingface.md"), {})
    assert json.loads((here / "my-model/config.json").read_text())["architectures"] == ["RobertaForMaskedLM"]
    shutil.rmtree("my-model")  # 500 MB, which pytest would keep


@pytest.mark.hub
def test_the_prediction_example_runs(here, tiny, capsys):
    write_reviews("held_out.csv")
    isoflop.pretrain("modern-micro", "mlm", "corpus/", "runs/base", tiny | {"steps": 2})
    isoflop.finetune("runs/base", isoflop.task("held_out.csv", label="stars"), "runs/reviews", {"steps": 2})
    exec(example("finetuning.md"), {})
    labels, answers, scores = capsys.readouterr().out.splitlines()[-3:]
    assert re.findall(r"'label': '(\w+)'", labels) == ["POSITIVE", "NEGATIVE"]
    assert "'answer': 'Ada'" in answers
    assert "'accuracy'" in scores
