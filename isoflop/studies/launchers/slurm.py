"""A study as Slurm job arrays: one script for each stage, which waits for the stages before it."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isoflop.errors import UserError, unknown
from isoflop.files import read_json, write_json
from isoflop.settings import require, section
from isoflop.studies.launchers.launch import ENVIRONMENT, PREPARE, REPORT, Draft, Jobs, Submission, command

JOB_IDS = "jobs.json"
DEFAULT_ARRAY_SIZE = 1001  # Slurm's own, for a dry run on a machine without Slurm
WARNING_SECONDS = 300  # before the time limit, for a run to save
RESERVED = ("array", "chdir", "clusters", "dependency", "error", "output", "test-only", "wait", "wrap")
GPU_OPTIONS = re.compile(r"gres.*|.*gpu.*|tres-.*")
TASK_OPTIONS = re.compile(r"nodes|ntasks.*")

# After SIGTERM a task's status is 143 however it ends: JAX aborts a process whose peer has left first.
STOPPABLE = ("bash", "-c", 'trap "exit 143" TERM; "$@"', "job")

REQUEUE = """\
# 143 is SIGTERM: pre-emption, or the time limit is near. After scancel the job is no longer RUNNING.
if [ $status = 143 ] && [ "$(squeue --noheader --format=%T --jobs=$task)" = RUNNING ]; then
    scontrol requeue $task
fi
exit $status"""


@dataclass(frozen=True)
class Site:
    options: Mapping[str, Any]  # of sbatch, as `NAME` for every stage or `STAGE.NAME`; True for one without a value
    setup: str | None = None  # a line of shell that every job runs first
    throttle: int | None = None  # tasks of an array at once
    array_size: int | None = None  # the most tasks in an array


def submit(draft: Draft, site: Site, dry_run: bool) -> Submission:
    stages = draft.launch.stages
    _check(site.options, stages)
    has_slurm = shutil.which("sbatch") is not None
    require(has_slurm or dry_run, "There is no sbatch here. Launch from the cluster's login node, or add --dry-run.")
    size = _array_size(site, has_slurm, dry_run)
    scripts = {jobs.stage: _script(draft, jobs, site, min(size, len(jobs.indices))) for jobs in stages}
    if dry_run:
        names = [stage.upper() for stage in scripts]
        parts = (
            " ".join(["# sbatch", *_dependency(names[:place]), f"{stage}.sh\n{script}"])
            for place, (stage, script) in enumerate(scripts.items())
        )
        return Submission(draft.folder, "\n".join(parts).rstrip(), scripts)

    ids = _queue(draft, scripts, site)
    lines = [f"{jobs.stage}: Slurm job {ids[jobs.stage]}" for jobs in stages]
    lines += [f"Logs:   {draft.folder / 'logs'}", f"Watch:  isoflop status {shlex.quote(draft.launch.out)}"]
    return Submission(draft.folder, "\n".join([*lines, f"Cancel: scancel {' '.join(ids.values())}"]), scripts, ids)


def _check(options: Mapping[str, Any], stages: Sequence[Jobs]) -> None:
    known = [jobs.stage for jobs in stages]
    for key, value in options.items():
        stage, _, name = key.rpartition(".")
        if stage and stage not in known:
            raise unknown("stage", stage, known)
        require(
            re.fullmatch(r"[a-z][a-z0-9-]+", name),
            f"'{key}' is not an option of sbatch. Write its long name without dashes, as in --sbatch partition=gpu.",
        )
        require(name not in RESERVED, f"isoflop sets or rules out sbatch's --{name} itself. Leave it out.")
        require(str(value).isprintable(), f"sbatch cannot read a line break or control character in --{name}.")
        require(
            stage not in (PREPARE, REPORT) or not TASK_OPTIONS.fullmatch(name) or str(value) == "1",
            f"A job of the stage {stage} is one process. Leave out {key}.",
        )


def _array_size(site: Site, has_slurm: bool, dry_run: bool) -> int:
    try:
        settings = _slurm("scontrol", "show", "config") if has_slurm else ""
    except UserError:
        if not dry_run:
            raise
        settings = ""
    limits = [int(limit) for limit in re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", settings)]
    require(all(limits), "This cluster allows no job arrays. Submit `isoflop run --shard I/N` in jobs of your own.")
    return min([*(limits or [DEFAULT_ARRAY_SIZE]), *([site.array_size] if site.array_size else [])])


def _options(jobs: Jobs, site: Site) -> dict[str, Any]:
    """The site's options for one stage."""
    options = {name: value for name, value in site.options.items() if "." not in name}
    if jobs.stage in (PREPARE, REPORT):
        options = {name: value for name, value in options.items() if not GPU_OPTIONS.fullmatch(name)}
    if not jobs.distributed:
        options = {name: value for name, value in options.items() if not TASK_OPTIONS.fullmatch(name)}
        options |= {"nodes": 1, "ntasks": 1}
    for stage in (jobs.stage.removeprefix("tune-"), jobs.stage):  # trials are like the runs that they stand for
        options |= section(site.options, stage)
    if jobs.stage not in (PREPARE, REPORT):  # which keep no checkpoint, so would be cut short for ever
        options = {"signal": f"TERM@{_warning_seconds(str(options.get('time')))}"} | options
    return {name: value for name, value in options.items() if value not in ("", None) and value is not False}


def _warning_seconds(limit: str) -> int:
    """A short time limit gets a shorter warning, so that most of it is left for training."""
    short = re.fullmatch(r"(?:0+[:-](?:0+:)?(?=\d+:\d+$))?(\d+)(?::(\d+))?", limit)  # [0:]MINUTES[:SECONDS]
    seconds = 60 * int(short[1]) + int(short[2] or 0) if short else 0
    return min(WARNING_SECONDS, seconds // 4 or WARNING_SECONDS)


def _script(draft: Draft, jobs: Jobs, site: Site, tasks: int) -> str:
    log = str(draft.folder / "logs" / jobs.stage)
    # Slurm reads % in a log's path as a pattern, and after a backslash it no longer fills in the array's %a.
    plain = log.isprintable() and not re.search(r"[%\\]", log)
    options = {
        "job-name": re.sub(r"[^\w.-]", "_", f"{draft.launch.name}-{jobs.stage}"),
        "array": f"0-{tasks - 1}" + (f"%{site.throttle}" if site.throttle else ""),
        "output": f"{log}-%a.log" if plain else os.devnull,
        "open-mode": "append",
        "requeue": True,
        **_options(jobs, site),
    }
    environment = ENVIRONMENT | (draft.launch.on_cpu if jobs.stage in (PREPARE, REPORT) else {})
    srun = ["srun", "--export=ALL", "--kill-on-bad-exit=0"]  # a task that has saved must not cut another short
    if "cpus-per-task" in options:  # which srun does not inherit in every version
        srun.append(f"--cpus-per-task={options['cpus-per-task']}")
    program = " ".join(map(_word, [*command("jobs", draft.folder), jobs.stage]))
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{name}" + ("" if value is True else f"={_value(value)}") for name, value in options.items()),
        "",
        *([] if plain else [f"exec >> {_word(log)}-$SLURM_ARRAY_TASK_ID.log 2>&1"]),
        f"cd {_word(draft.launch.directory)} || exit",
        *([f"eval {_word(site.setup)} || exit"] if site.setup else []),
        f"export {' '.join(f'{name}={value}' for name, value in environment.items())}",
        "trap : TERM  # stays while the run saves",
        f"{' '.join(map(_word, [*srun, *STOPPABLE]))} \\\n    {program} $SLURM_ARRAY_TASK_ID {tasks}",
        "status=$? task=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID",
        REQUEUE,
    ]
    return "\n".join(lines) + "\n"


def _word(text: str) -> str:
    """One word for bash, on one line."""
    if text.isprintable():
        return shlex.quote(text)
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(text))
    return f"$'{''.join(escaped)}'"


def _value(value: Any) -> str:
    """One word for sbatch, which has quotes and backslashes but expands nothing."""
    text = str(value)
    return text if re.fullmatch(r"[\w@%+=:,./-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _dependency(earlier: Sequence[str]) -> list[str]:
    """Without the data, later jobs are cancelled. Past that, a failed job stops neither the others nor the report."""
    if not earlier:
        return []
    rest = f",afterany:{':'.join(earlier[1:])}" if earlier[1:] else ""
    return [f"--dependency=afterok:{earlier[0]}{rest}", "--kill-on-invalid-dep=yes"]


def _queue(draft: Draft, scripts: Mapping[str, str], site: Site) -> dict[str, str]:
    """Submits every script or none."""
    unfinished = _unfinished(draft)
    ids: dict[str, str] = {}
    try:
        draft.keep()
        for jobs in draft.launch.stages:
            path = draft.folder / f"{jobs.stage}.sh"
            path.write_text(scripts[jobs.stage], encoding="utf-8")
            # The first job is held until all are in the queue.
            first = ["--hold", *([f"--dependency=afterany:{':'.join(unfinished)}"] if unfinished else [])]
            arguments = ["sbatch", "--parsable", *(_dependency(list(ids.values())) or first), str(path)]
            ids[jobs.stage] = _slurm(*arguments, environment=_environment(jobs, site)).split()[-1].split(";")[0]
        write_json(draft.folder / JOB_IDS, {"out": draft.launch.out, "jobs": ids})
        _slurm("scontrol", "release", ids[PREPARE])
    except BaseException:
        if ids:
            subprocess.run(["scancel", *ids.values()], check=False)
        draft.discard()
        raise
    return ids


def _unfinished(draft: Draft) -> list[str]:
    """The jobs of this study's earlier launches that are still in the queue. A new launch waits for them."""
    records = map(read_json, draft.folder.parent.glob(f"*/{JOB_IDS}"))
    ids = {job for record in records if record["out"] == draft.launch.out for job in record["jobs"].values()}
    return sorted(ids.intersection(_slurm("squeue", "--all", "--noheader", "--format=%F").split())) if ids else []


def _environment(jobs: Jobs, site: Site) -> dict[str, str]:
    """Less the SBATCH_* variables that would go before the script's own lines."""
    own = {"timelimit" if name == "time" else name for name in (*_options(jobs, site), *RESERVED, "array-inx")}

    def overrules(variable: str) -> bool:
        name = variable.removeprefix("SBATCH_").lower().replace("_", "-")
        return name in own or (jobs.stage in (PREPARE, REPORT) and bool(GPU_OPTIONS.fullmatch(name)))

    return {name: value for name, value in os.environ.items() if not (name.startswith("SBATCH_") and overrules(name))}


def _slurm(*arguments: str, environment: Mapping[str, str] | None = None) -> str:
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=False)
    subject = f" for {Path(arguments[-1]).name}" if arguments[0] == "sbatch" else ""
    require(done.returncode == 0, f"{arguments[0]} failed{subject}, so nothing is queued: {done.stderr.strip()}")
    return done.stdout
