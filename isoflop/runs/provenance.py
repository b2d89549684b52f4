"""Which code produced a run. Nothing here names a user, a host or a path."""

import ast
import dis
import inspect
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import CodeType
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


def legs(provenance: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """The launches that have trained a run. Release 0.1.0 recorded only the latest."""
    return provenance.get("legs", [{"step": 0, "seconds": 0.0, **provenance}]) if provenance else []


def device_hours(legs: Sequence[Mapping[str, Any]], seconds: float) -> float:
    """Each leg's time on its own devices, less what a later leg did again."""
    total = 0.0
    for leg in reversed(legs):
        total += max(0, seconds - leg["seconds"]) * len(leg["devices"])
        seconds = min(seconds, leg["seconds"])
    return total / 3600


def definitions(kind: type) -> str:
    """The code in a class's file and in the user's files that it imports, less comments and a study's `get_config`."""
    try:
        files = [Path(inspect.getfile(kind)).resolve()]
        modules = [_statements(files[0])]
    except (OSError, TypeError):  # a class typed into a notebook has no file, but its methods have code
        methods = filter(inspect.isfunction, (getattr(value, "__func__", value) for value in vars(kind).values()))
        return repr([_compiled(method, method.__globals__, set()) for method in methods])
    for file, statements in zip(files, modules, strict=True):  # both grow
        for imported in _imported(file, statements):
            if imported not in files:
                files.append(imported)
                modules.append(_statements(imported))
    return "\n".join(ast.unparse(node) for statements in modules for node in statements)


def _statements(file: Path) -> list[ast.stmt]:
    def is_study(node: ast.stmt) -> bool:
        classes = [inner for inner in ast.walk(node) if isinstance(inner, ast.ClassDef)]
        return isinstance(node, ast.FunctionDef) and node.name == "get_config" and not classes

    return [node for node in ast.parse(file.read_bytes()).body if not is_study(node)]


def _imported(file: Path, statements: list[ast.stmt]) -> Iterator[Path]:
    """Found without importing, so that it does not matter which of them have been imported so far."""
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    on_path = [Path(entry).resolve() for entry in sys.path]
    own = [path for path in on_path if not path.is_relative_to(standard) and not path.name.endswith("-packages")]
    for node in (inner for statement in statements for inner in ast.walk(statement)):
        if isinstance(node, ast.Import):
            names, level = [alias.name for alias in node.names], 0
        elif isinstance(node, ast.ImportFrom):
            names, level = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names], node.level
        else:
            continue
        for parts in (name.split(".") for name in names if level or name.split(".")[0] not in PACKAGES):
            for root in file.parents[level - 1 : level] if level else [file.parent, *own]:
                paths = [root.joinpath(*parts[:end]) for end in range(0 if level else 1, len(parts) + 1)]
                candidates = [each for path in paths for each in (path / "__init__.py", Path(f"{path}.py"))]
                if found := list(filter(Path.is_file, candidates)):
                    yield from found
                    break


def _compiled(value: Any, scope: Mapping[str, Any], seen: set[CodeType]) -> Any:
    """A function's instructions and constants, with the functions and numbers of its notebook that it uses."""
    value = getattr(value, "__func__", value)
    if inspect.isfunction(value) and value.__globals__ is scope and value.__code__ not in seen:
        seen.add(value.__code__)
        return _compiled((value.__code__, value.__defaults__), scope, seen)
    if isinstance(value, CodeType):
        used = [scope.get(each.argval) for each in dis.get_instructions(value) if each.opname == "LOAD_GLOBAL"]
        return [value.co_code, value.co_names, _compiled((*value.co_consts, *used), scope, seen)]
    if isinstance(value, tuple | list):
        return [_compiled(part, scope, seen) for part in value]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return value if isinstance(value, int | float | str) else None
