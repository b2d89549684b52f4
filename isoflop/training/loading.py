"""Opens a trained model: a run's folder, a Hugging Face folder or a Hub name."""

import hashlib
from functools import lru_cache
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from isoflop.data.tokenizer import load_tokenizer
from isoflop.errors import UserError
from isoflop.files import digest
from isoflop.hub.reading import read_model
from isoflop.models.config import ModelConfig
from isoflop.models.presets import PRESETS
from isoflop.models.stack import Parameters
from isoflop.pretrained import Model
from isoflop.runs.folder import RunFolder
from isoflop.settings import flatten, from_record, require, to_record
from isoflop.training.checkpoints import FINAL, read_final
from isoflop.training.devices import set_up


def load(source: str | Path) -> Model:
    """The model at `source`, with float32 NumPy weights."""
    set_up()  # before anything starts JAX
    require(
        source not in PRESETS,
        f"'{source}' is a preset, which has no weights. "
        f"Give a Hub name in the form org/name, or a folder, as in ./{source}. `isoflop pretrain` makes one.",
    )
    run = RunFolder(source)
    if not (run.path / "provenance.json").is_file():
        return read_model(source)
    config, result = run.config(), run.result()
    if config is None or result is None:
        raise UserError(f"The run in {source} has not finished. Run its command again to finish it.")
    require(result["state"] == "finished", f"The run in {source} diverged, so it has no model.")
    require(
        (run.checkpoints / FINAL).is_dir(),
        f"The run in {source} kept only its scores. `isoflop finetune` keeps weights.",
    )
    parameters = read_final(run.checkpoints)
    model = from_record(ModelConfig, config["model"])
    return Model(model, parameters, load_tokenizer(run.tokenizer), tuple(config.get("labels", ())))


@lru_cache(maxsize=1)
def fingerprint(model: Model) -> str:
    """Identifies a model by its content, wherever it is stored."""
    weights = hashlib.sha256()
    for leaf in jax.tree.leaves(model.parameters):
        weights.update(np.ascontiguousarray(leaf).data)
    return digest([to_record(model.config), model.tokenizer.hash, weights.hexdigest()])


def transfer(trained: Parameters, fresh: Parameters) -> Parameters:
    """`fresh`, with each top-level part that `trained` has in the same shape taken from there."""
    parameters = dict(fresh)
    for name, part in fresh.items():
        known, wanted = flatten(trained.get(name, {})), flatten(part)
        if all(key in known and known[key].shape == leaf.shape for key, leaf in wanted.items()):
            parameters[name] = unflatten_dict({key: known[key] for key in wanted}, sep=".")
        else:
            require(name != "backbone", "The trained model's weights do not fit these model settings. Drop the change.")
    return parameters
