"""Opens a trained model: a run's folder, a Hugging Face folder or a Hub name."""

import hashlib
from collections.abc import Hashable, Iterable
from dataclasses import fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from isoflop.data.tokenizer import load_tokenizer
from isoflop.errors import UserError
from isoflop.files import digest, is_remote, local_copy
from isoflop.hub.reading import read_model
from isoflop.models.config import ModelConfig
from isoflop.models.presets import PRESETS
from isoflop.models.stack import Parameters
from isoflop.objectives.base import Objective
from isoflop.objectives.catalog import OBJECTIVES
from isoflop.pretrained import Model
from isoflop.runs.folder import RunFolder
from isoflop.settings import flatten, from_record, require, to_record
from isoflop.training.devices import set_up

CACHED_BYTES = 2**31  # a larger model is freed as soon as its caller drops it
# What fine-tuning builds on. Any other head that a continued run did not train would give stale answers.
CARRIED_OVER = ("pooler", "pair_head")


def load(source: str | Path) -> Model:
    """The model at `source`, with read-only float32 NumPy weights. The last two are read again only if they change."""
    set_up()  # before anything starts JAX
    require(
        source not in PRESETS,
        f"'{source}' is a preset, which has no weights. "
        f"Give a Hub name in the form org/name, or a folder, as in ./{source}. `isoflop pretrain` makes one.",
    )
    is_run = (RunFolder(source).path / "provenance.json").is_file()
    require(
        is_run or not (RunFolder(source).path / "study.json").is_file(),
        f"{source} is a study, which holds many models. Give one of the folders in its runs/: "
        f"`isoflop status {source} --json` says which is which.",
    )
    if is_remote(source) and not is_run:
        source = local_copy(source)
    model = _read(source, is_run, _run_stamp(source) if is_run else _stamp(Path(source).expanduser().glob("*")))
    if sum(leaf.nbytes for leaf in jax.tree.leaves(model.parameters)) > CACHED_BYTES:
        _read.cache_clear()
    # The caller gets a tree of its own, so that it cannot change what the next one gets.
    return replace(model, parameters=jax.tree.map(lambda leaf: leaf, model.parameters))


@lru_cache(maxsize=2)  # a model to continue, and its teacher
def _read(source: str | Path, is_run: bool, stamp: Hashable) -> Model:
    model = _read_run(RunFolder(source)) if is_run else read_model(source)
    for leaf in jax.tree.leaves(model.parameters):
        leaf.flags.writeable = False
    return model


def _read_run(run: RunFolder) -> Model:
    from isoflop.training.checkpoints import FINAL, read_final  # Orbax is slow to import, and only runs need it

    require(
        (run.checkpoints / FINAL).is_dir(),
        f"The run in {run.path} kept only its scores. `isoflop finetune` keeps weights.",
    )
    config = run.config() or {}
    return Model(
        from_record(ModelConfig, config["model"]),
        read_final(run.checkpoints),
        load_tokenizer(local_copy(run.tokenizer)),
        tuple(config.get("labels", ())),
        config.get("objective", {}),
        config if "task" in config else {},
    )


def _run_stamp(source: str | Path) -> Hashable:
    """A run that is made again differs in its result's seconds at least."""
    run = RunFolder(source)
    config, result = run.config(), run.result()
    if config is None or result is None:
        raise UserError(f"The run in {source} has not finished. Run its command again to finish it.")
    require(result["state"] == "finished", f"The run in {source} diverged, so it has no model.")
    return digest([config, result]), _stamp([] if is_remote(source) else run.checkpoints.rglob("*"))


def _stamp(files: Iterable[Path]) -> Hashable:
    """A Hub name has no files here, and so means one model for as long as that is cached."""
    states = {file: file.stat() for file in files if file.is_file()}
    return frozenset((file, each.st_ino, each.st_size, each.st_ctime_ns) for file, each in states.items())


@lru_cache(maxsize=1)
def fingerprint(model: Model) -> str:
    """Identifies a model by its content, wherever it is stored."""
    weights = hashlib.sha256()
    for leaf in jax.tree.leaves(model.parameters):
        weights.update(np.ascontiguousarray(leaf).data)
    return digest([to_record(model.config), model.tokenizer.hash, weights.hexdigest()])


def transfer(trained: Parameters, fresh: Parameters) -> Parameters:
    """`fresh`, with each top-level part that `trained` has in the same shape taken from there."""
    require(
        "decoder" in trained.get("backbone", {}) or not {"encoder", "decoder"} <= fresh.get("backbone", {}).keys(),
        "Fine-tuning left this model without its decoder, which is needed here. Start from the pre-trained model.",
    )
    parameters = dict(fresh)
    for name, part in fresh.items():
        known, wanted = flatten(trained.get(name, {})), flatten(part)
        if all(key in known and known[key].shape == leaf.shape for key, leaf in wanted.items()):
            parameters[name] = unflatten_dict({key: known[key] for key in wanted}, sep=".")
        else:
            require(name != "backbone", "The trained model's weights do not fit these model settings. Drop the change.")
    return parameters


def carried_over(start: Model | None, model: ModelConfig) -> Parameters:
    """The parts of `start` that a continued run hands on even if its objective has no use for them."""
    if start is None or start.config.pooler != model.pooler:
        return {}
    return {name: start.parameters[name] for name in CARRIED_OVER if name in start.parameters}


def objective_defaults(start: Model, objective: str | Objective) -> dict[str, Any]:
    """The settings that `start` was pre-trained with, if that was by the objective of this name."""
    kind = OBJECTIVES.get(objective) if isinstance(objective, str) else None
    if kind is None or start.objective.get("name") != kind.__name__:
        return {}
    # A teacher is stored as its hash and its config, from which it cannot be found.
    names = [setting.name for setting in fields(kind) if not setting.metadata.get("source")]
    return {name: value for name, value in start.objective.items() if name in names and not isinstance(value, dict)}
