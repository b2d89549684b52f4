"""Reads the weights of a Hugging Face model as PyTorch would name and lay them out. Nothing is unpickled."""

import json
import mmap
import re
import weakref
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors
from flax.serialization import msgpack_restore
from flax.traverse_util import flatten_dict

from isoflop.data.locations import locate
from isoflop.errors import UserError
from isoflop.hub.tensors import Tensors

FORMATS = ("model.safetensors", "flax_model.msgpack")  # in order of preference; either may be sharded
DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "BOOL": "bool",
}


def read_weights(source: str | Path) -> Tensors | None:
    """None if the folder or Hub repository has neither format. Only one is downloaded."""
    for whole in FORMATS:
        index = f"{whole}.index.json"
        folder = locate(source, [whole, index])
        if (folder / whole).is_file():
            return _read_file(folder / whole)
        if (folder / index).is_file():
            shards = _shards(folder / index)
            folder = locate(source, shards)
            return {name: tensor for shard in shards for name, tensor in _read_file(folder / shard).items()}
    return None


def _shards(index: Path) -> list[str]:
    try:
        return sorted({Path(shard).name for shard in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{index.name} is damaged. Fetch the model again.") from error


def _read_file(file: Path) -> Tensors:
    try:
        if file.suffix == ".msgpack":
            tensors = flatten_dict(msgpack_restore(file.read_bytes()), sep=".")
        else:
            tensors = _map_safetensors(file)
    except Exception as error:  # neither library has one class for a bad file
        raise UserError(f"{file.name} is missing or damaged ({error}). Fetch the model again.") from error
    return {_current_name(name): tensor.T if name.endswith(".kernel") else tensor for name, tensor in tensors.items()}


def _map_safetensors(file: Path) -> Tensors:
    """Views of the file. The NumPy reader in safetensors copies, and lacks the float types that only JAX has."""
    with safetensors.safe_open(file, "numpy") as checked:
        names = checked.keys()
    with file.open("rb") as opened:
        mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    content = np.frombuffer(mapped, np.uint8)
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header, data = json.loads(content[8:start].tobytes()), content[start:]

    def array(dtype: str, shape: list[int], data_offsets: list[int]) -> np.ndarray:
        tensor = data[slice(*data_offsets)].view(jnp.dtype(DTYPES[dtype])).reshape(shape)
        weakref.finalize(tensor, mapped.madvise, mmap.MADV_DONTNEED)  # or the process would hold the model twice
        return tensor

    return {name: array(**header[name]) for name in names}


def _current_name(name: str) -> str:
    """Flax has its own words for a weight, and old checkpoints have TensorFlow's."""
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.(kernel|embedding|scale|gamma)$", ".weight", name))
