"""Opens a trained model: a run's folder, a Hugging Face folder or a Hub name."""

import hashlib
from functools import lru_cache
from pathlib import Path

import jax
import numpy as np

from isoflop.data.tokenizer import load_tokenizer
from isoflop.errors import UserError
from isoflop.files import digest
from isoflop.models.config import ModelConfig
from isoflop.pretrained import Model
from isoflop.runs.folder import RunFolder
from isoflop.settings import from_record, require, to_record


def load(source: str | Path) -> Model:
    """The model at `source`, with float32 NumPy weights."""
    run = RunFolder(source)
    if not (run.path / "provenance.json").is_file():
        from isoflop.hub.reading import read_model

        return read_model(source)
    from isoflop.training.checkpoints import read_parameters  # Orbax takes a second to import

    config, result = run.config(), run.result()
    if config is None or result is None:
        raise UserError(f"The run in {source} has not finished. Run its command again to finish it.")
    require(result["state"] == "finished", f"The run in {source} diverged, so it has no model.")
    require(run.checkpoints.is_dir(), f"The run in {source} kept only its scores. `isoflop finetune` keeps weights.")
    parameters = read_parameters(run.checkpoints, result["steps"])
    model = from_record(ModelConfig, config["model"])
    return Model(model, parameters, load_tokenizer(run.tokenizer), tuple(config.get("labels", ())))


@lru_cache(maxsize=1)
def fingerprint(model: Model) -> str:
    """Identifies a model by its content, wherever it is stored."""
    weights = hashlib.sha256()
    for leaf in jax.tree.leaves(model.parameters):
        weights.update(np.ascontiguousarray(leaf).data)
    return digest([to_record(model.config), model.tokenizer.hash, weights.hexdigest()])
