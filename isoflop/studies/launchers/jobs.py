"""The program that does a launch's jobs: `FOLDER STAGE TASK TASKS` in a Slurm array, or `FOLDER` as a local worker."""

import logging
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from isoflop.errors import UserError, explaining_a_full_disk
from isoflop.runs import signals
from isoflop.studies.launchers.launch import Launch

logger = logging.getLogger("isoflop")


def array_task(folder: Path, stage: str, task: int, tasks: int) -> bool:
    """Does every `tasks`-th job of a stage, since a stage may have more jobs than an array may have tasks."""
    launch = Launch.read(folder)
    jobs = next(jobs for jobs in launch.stages if jobs.stage == stage)
    together, succeeded = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1, True
    for index in jobs.indices[task::tasks]:
        succeeded &= _attempt(folder, launch.out, stage, index, together)
        if together and not succeeded:  # the others wait in a step, and JAX's own exit would wait for them
            os._exit(1)
    return succeeded


def serve(folder: Path) -> bool:
    """Does the job on each line of standard input, and answers each with an empty line."""
    out, answers = Launch.read(folder).out, os.dup(1)
    threading.Thread(target=_stop_when_orphaned, args=[os.getppid()], daemon=True).start()
    for stage, index in map(str.split, sys.stdin):
        with (folder / "logs" / f"{stage}-{index}.log").open("a") as log:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())
        if not _attempt(folder, out, stage, int(index), together=False):
            return False
        os.write(answers, b"\n")
    return True


def _attempt(folder: Path, out: str, stage: str, index: int, together: bool) -> bool:
    from isoflop.studies.launchers.snapshot import read_inputs  # by now, a local worker has been pinned
    from isoflop.studies.running import run_jobs

    try:
        with explaining_a_full_disk(out):
            inputs = read_inputs(folder, together)
            run_jobs(inputs.asked, out, stage, [index], inputs, Launch.read(folder).source)
    except (UserError, OSError) as error:
        print(f"isoflop: {error}", file=sys.stderr, flush=True)
    except Exception:
        traceback.print_exc()
    else:
        logger.info(f"{stage} {index} is done")
        return True
    return False


def _stop_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)


def main(folder: str, *task: str) -> bool:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.WARNING if task and int(os.environ.get("SLURM_PROCID", 0)) else logging.INFO)  # one log
    with signals.enforced("isoflop: stopped"):
        return array_task(Path(folder), task[0], int(task[1]), int(task[2])) if task else serve(Path(folder))


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
