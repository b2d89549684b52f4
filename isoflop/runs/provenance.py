"""Which code produced a run. Nothing here names a user, a host or a path."""

import ast
import inspect
import platform
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

PACKAGES = ("isoflop", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "numpy")


@cache
def code_provenance() -> dict[str, Any]:
    versions = {"python": platform.python_version(), **{package: version(package) for package in PACKAGES}}
    return {"commit": _commit(), "versions": versions}


def _commit() -> str | None:
    checkout = Path(__file__).resolve().parents[2]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def definitions(kind: type) -> str:
    """The code in the file that defines a class, less comments and the study's own `get_config`."""
    try:
        module = ast.parse(Path(inspect.getfile(kind)).read_bytes())
    except (OSError, TypeError):  # a class typed into a notebook has no file, but its methods have code
        functions = [value for value in vars(kind).values() if inspect.isfunction(value)]
        return repr([(function.__code__.co_code, function.__code__.co_names) for function in functions])

    def is_study(node: ast.stmt) -> bool:
        classes = [inner for inner in ast.walk(node) if isinstance(inner, ast.ClassDef)]
        return isinstance(node, ast.FunctionDef) and node.name == "get_config" and not classes

    return "\n".join(ast.unparse(node) for node in module.body if not is_study(node))
