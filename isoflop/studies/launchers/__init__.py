"""Runs a study in this process, in workers on this machine, or on Slurm."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isoflop.errors import unknown
from isoflop.settings import require
from isoflop.studies.launchers import local, slurm
from isoflop.studies.launchers.launch import Submission, drafted

if TYPE_CHECKING:
    from isoflop.studies.definition import Sources
    from isoflop.studies.report import Report

OPTIONS = {
    "local": {"dry_run", "logs", "throttle", "per_gpu"},
    "slurm": {"dry_run", "logs", "throttle", "sbatch", "setup", "array_size"},
}


def run(
    study: str | Path,
    out: str | Path,
    overrides: Mapping[str, Any] | None = None,
    corpus: "Sources | None" = None,
    tasks: "Sources | None" = None,
    shard: tuple[int, int] | None = None,
    source: dict[str, Any] | None = None,
    *,
    launcher: str | None = None,
    dry_run: bool = False,
    logs: str | Path | None = None,
    throttle: int | None = None,
    per_gpu: int | None = None,
    sbatch: Mapping[str, Any] | None = None,
    setup: str | None = None,
    array_size: int | None = None,
) -> "Report | Submission":
    """Runs whatever of a study is not yet in `out`, and returns its report. docs/clusters.md has the options.

    With `launcher="slurm"` or `dry_run`, returns at once with what was, or would be, started.
    """
    counts = {"throttle": throttle, "per_gpu": per_gpu, "array_size": array_size}
    _check(launcher, counts, {"dry_run": dry_run or None, "logs": logs, "sbatch": sbatch or None, "setup": setup})
    if launcher is None:
        from isoflop.studies import running  # launchers leave JAX, and so the GPUs, to their jobs

        return running.run(study, out, overrides, corpus, tasks, shard, source)
    with drafted(study, out, overrides or {}, corpus, tasks, shard, logs, source) as draft:
        if launcher == "local":
            return local.run(draft, per_gpu or 1, throttle, dry_run)
        return slurm.submit(draft, slurm.Site(sbatch or {}, setup, throttle, array_size), dry_run)


def _check(launcher: str | None, counts: Mapping[str, int | None], others: Mapping[str, Any]) -> None:
    if launcher is not None and launcher not in OPTIONS:
        raise unknown("launcher", launcher, OPTIONS)
    for name, value in {**counts, **others}.items():
        flag, takers = f"--{name.replace('_', '-')}", [each for each in OPTIONS if name in OPTIONS[each]]
        require(value is None or launcher in takers, f"{flag} needs --launcher {' or '.join(takers)}.")
        require(value is None or name not in counts or value > 0, f"{flag} must be above 0, not {value}.")
