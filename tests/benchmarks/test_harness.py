"""The benchmark measures what it says, at a tiny scale."""

import json
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def command(module, *arguments):
    line = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    return subprocess.check_output(line, text=True, cwd=ROOT)


def test_the_table_has_each_rows_latest_result_against_its_fastest_peer(tmp_path):
    from benchmarks.works import WORKS

    def result(name, rounds, **facts):
        shared = {"device": "cpu", "software": name, "dtype": "float32", "peak_bytes": 1e6 * rounds[1]}
        return {"name": name, "speed": rounds[1], "rounds": rounds, **shared, **facts}

    # A step of 4,096 tokens takes a second.
    ours = result("isoflop", [4000, 4096, 4200], ratio=1.6, flops=1e11, computed_flops=9e10, ceiling=1.5e11)
    peers = [result("eager", [1, 2000, 9000], ceiling=2e11), result("compiled", [2500, 2560, 2600])]
    row = {"work": "electra-small-mlm", **asdict(WORKS["electra-small-mlm"]), "processor": "a CPU", "failures": []}
    records = [row | {"results": [ours | {"ratio": 9}, *peers]}, row | {"results": [ours, *peers]}]
    start_up = {"work": "pretrain:modern-tiny", "command": "pretrain", "on_gpu": False, "cold": 12, "warm": [3, 5, 4]}
    records += [start_up, start_up | {"work": "pretrain:llama-135m", "on_gpu": True}]
    (tmp_path / "results.jsonl").write_text("\n".join(map(json.dumps, records)))
    lines = command("table", tmp_path / "results.jsonl", "--markdown").splitlines()
    assert lines[2:4] == [
        "| electra-small-mlm | 32 × 128 | 2 | 1.60 short | 4,096 (4,000–4,200) tokens | 2,560 (2,500–2,600) compiled "
        "| 4.1, 2.6 |  | 50% (45%) |",
        "",
    ]
    assert lines[-1].startswith("- pretrain:modern-tiny starts its first step after 4.0 (3.0–5.0) s")


def test_peak_memory_is_not_inherited():
    ballast = b"x" * 300_000_000
    question = "from benchmarks.contender import peak_resident; print(peak_resident())"
    assert int(subprocess.check_output([sys.executable, "-c", question], cwd=ROOT)) < len(ballast) / 2


@pytest.mark.peer
def test_the_peers_have_the_same_parameters_and_products():
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from benchmarks.isoflop_side import pinned_objective
    from benchmarks.peer_pretraining import LOSSES
    from benchmarks.works import WORKS
    from isoflop.training.recipes import pretrain_config

    works = {(work.model, work.objective): work for work in WORKS.values() if work.kind == "pretraining"}
    for work in (replace(work, layers=2) for work in works.values()):
        with torch.device("meta"), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            loss = LOSSES[work.objective](work)
            loss(torch.zeros(work.batch, loss.length, dtype=torch.long)).backward()
        sizes = {"batch": work.batch, "length": work.length, "model.layers": 2, "optimizer.kind": "adamw"}
        price = pretrain_config(work.model, pinned_objective(work), sizes).price
        assert sum(weight.numel() for weight in loss.parameters()) == price.trained_parameters, work
        # isoflop rounds the number of masked positions up, and the peer to the nearest.
        assert 0.97 < counter.get_total_flops() / price.flops <= 1, work


@pytest.mark.peer
def test_a_row_and_its_breakdown(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setenv("XLA_FLAGS", "")  # without optimisation, measuring the ceiling would take minutes
    tiny = ["modern-tiny", "--layers", 1, "--batch", 2, "--length", 16]
    quick = ["--peers", "eager", "--rounds", 1, "--together", "--results", tmp_path / "results.jsonl"]
    shown = command("side_by_side", "commands", *tiny, *quick)
    assert "modern-tiny" in shown and "`isoflop status` takes" in shown
    ours, peer = json.loads((tmp_path / "results.jsonl").read_text().splitlines()[1])["results"]
    assert ours["ratio"] == ours["speed"] / peer["speed"] and not ours["keeps_compiling"]
    assert 0.5 * ours["flops"] < ours["computed_flops"] <= ours["flops"]

    # The profile's products are those of the traced step.
    parts = json.loads(command("breakdown", *tiny, "--json"))
    assert parts["total"]["seconds_at_ceiling"] * parts["ceiling"] == pytest.approx(ours["computed_flops"], rel=0.05)
    assert {"matrix products", "optimiser"} < {kind["name"] for kind in parts["kinds"]}
    assert all(kind["seconds"] >= 0 for kind in parts["kinds"])


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "work"),
    [
        ("pretrain", "modern-tiny"),
        ("finetune", "finetuning-sweep"),
        ("predict", "prediction-tiny"),
        ("generate", "t5-small-greedy-1"),
    ],
)
def test_each_timed_command_runs_to_its_end(name, work):
    from benchmarks.commands import cold_and_warm
    from benchmarks.works import WORKS

    [seconds] = cold_and_warm(name, replace(WORKS[work], batch=8, steps=2, layers=1), rounds=0)
    assert seconds > 0.5  # a command that failed would have raised


def test_the_breakdown_of_preparing_adds_up():
    parts = json.loads(command("breakdown", "preparing", "--batch", 200, "--json"))
    assert {"tokenizers", "encoding.py"} < {kind["name"] for kind in parts["kinds"]}
    assert sum(kind["share"] for kind in parts["kinds"]) == pytest.approx(1)


def test_overlap_counts_the_dev_rows_that_share_a_phrase(tmp_path):
    from benchmarks.overlap import overlap

    (tmp_path / "corpus.txt").write_text("The quick, brown fox ran.\n\nNothing else here at all.\n")
    (tmp_path / "task").mkdir()
    (tmp_path / "task/train.csv").write_text("text,label\nnothing else here,yes\nsome other words,no\n")
    (tmp_path / "task/dev.csv").write_text("text,label\na QUICK brown fox,yes\nfox ran nothing,no\nbrown fox,no\n")
    assert [*overlap([tmp_path / "corpus.txt"], [tmp_path / "task"], 3).values()] == [(3, 2, 1)]
