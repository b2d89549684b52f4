"""Copies of the metrics for TensorBoard and Weights & Biases. Neither is imported unless it is asked for."""

import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import Any

from isoflop.errors import UserError
from isoflop.files import is_remote, read_json, user_cache
from isoflop.runs.folder import RunFolder
from isoflop.settings import require

Send = Callable[[Mapping[str, Any]], None]

# By default W&B also collects the command line, git state, packages, hardware and console output.
METRICS_ONLY: dict[str, Any] = {
    **dict.fromkeys(("disable_code", "disable_git", "disable_job_creation", "silent"), True),
    **dict.fromkeys(("x_disable_meta", "x_disable_stats", "x_disable_machine_info"), True),
    **dict.fromkeys(("save_code", "x_save_requirements"), False),
    "console": "off",
    "host": "isoflop",
}


def require_installed(tensorboard: bool, wandb: str | None) -> None:
    for setting, package, asked in (("tensorboard", "tensorboardX", tensorboard), ("wandb", "wandb", wandb)):
        cure = f"Install it with: pip install 'isoflop[{setting}]'"
        require(not asked or find_spec(package), f"The setting {setting} needs the package {package}. {cure}")


@contextmanager
def tensorboard(run: RunFolder, step: int) -> Iterator[Send]:
    from tensorboardX import SummaryWriter

    def send(row: Mapping[str, Any]) -> None:
        for name, value in _values(row).items():
            writer.add_scalar(name, value, row["step"])

    # The purge hides what a killed leg logged after its last checkpoint.
    with closing(SummaryWriter(str(run.path / "tensorboard"), purge_step=step + 1, flush_secs=30)) as writer:
        yield send


@contextmanager
def weights_and_biases(run: RunFolder, project: str, label: str) -> Iterator[Send]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    if not (run.path / "wandb.json").exists():
        run.write("wandb.json", {"id": secrets.token_hex(8)})
    folder = user_cache() if is_remote(run.path) else run.path
    folder.mkdir(parents=True, exist_ok=True)
    try:
        tracked = wandb.init(
            project=project,
            name=label,
            id=read_json(run.path / "wandb.json")["id"],
            resume="allow",
            reinit="create_new",
            dir=folder,
            config=run.config(),
            settings=wandb.Settings(**METRICS_ONLY),
        )
    except wandb.Error as error:
        raise UserError(f"W&B did not start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error
    try:
        yield lambda row: tracked.log(_values(row), step=row["step"], commit=True)
    finally:
        tracked.finish()


def _values(row: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in row.items() if name != "step" and value is not None}
