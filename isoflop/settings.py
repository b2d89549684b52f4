"""Settings are frozen dataclasses. This file changes them by dotted key, checks them, and stores them."""

import dataclasses
import math
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar

from isoflop.errors import UserError, unknown

Settings = TypeVar("Settings")

# Metadata of a field that changes how fast a result comes, but not the result. It is neither stored nor hashed.
UNSTORED = {"stored": False}


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_positive(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        require(value is None or value > 0, f"{name} must be above 0, not {value}.")


def require_share(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        require(0 <= value <= 1, f"{name} is a share and must lie between 0 and 1, not {value}.")


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    """{"a": {"b": 1}} becomes {"a.b": 1}."""
    flat = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat.update({f"{key}.{inner}": leaf for inner, leaf in flatten(value).items()})
        else:
            flat[key] = value
    return flat


def section(overrides: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The overrides under `name.`, without that prefix."""
    return {key.removeprefix(f"{name}."): value for key, value in overrides.items() if key.startswith(f"{name}.")}


def to_record(settings: Any) -> Any:
    """Settings as a JSON value."""
    if dataclasses.is_dataclass(settings):
        stored = [field.name for field in dataclasses.fields(settings) if field.metadata != UNSTORED]
        return {name: to_record(getattr(settings, name)) for name in stored}
    return [to_record(value) for value in settings] if isinstance(settings, tuple | list) else settings


def from_record(kind: type[Settings], record: Mapping[str, Any]) -> Settings:
    hints = typing.get_type_hints(kind)
    return kind(**{name: convert(name, value, hints[name]) for name, value in record.items()})


def keys(settings: Any) -> list[str]:
    """Every dotted key that `override` accepts."""
    return list(flatten(to_record(settings)))


def override(settings: Settings, overrides: Mapping[str, Any], elsewhere: Iterable[str] = ()) -> Settings:
    """A copy with the fields named by dotted keys changed. Text is read as the field's type.

    `elsewhere` are the keys of the command's other settings, which a misspelt key may have meant.
    """
    known = keys(settings)
    for key in overrides:
        if key not in known:
            raise unknown("setting", key, [*known, *elsewhere])
    return _replace(settings, overrides, prefix="")


def _replace(settings: Any, overrides: Mapping[str, Any], prefix: str) -> Any:
    changes = {}
    for name, hint in typing.get_type_hints(type(settings)).items():
        if name in overrides:
            changes[name] = convert(prefix + name, overrides[name], hint)
        elif inner := section(overrides, name):
            changes[name] = _replace(getattr(settings, name), inner, f"{prefix}{name}.")
    return dataclasses.replace(settings, **changes)


def convert(key: str, value: Any, hint: Any) -> Any:
    """`value`, which may be text from the command line, as the type `hint`."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    word = str(value).lower()
    if origin in (types.UnionType, typing.Union):
        return None if word == "none" and type(None) in arguments else convert(key, value, arguments[0])
    if origin is Literal:
        require(word in arguments, f"{key} must be one of {', '.join(arguments)}, not '{value}'.")
        return word
    if origin in (tuple, list):
        items = value.split(",") if isinstance(value, str) else value if hasattr(value, "__iter__") else [value]
        return tuple(convert(key, item, arguments[0]) for item in items)
    if hint is bool:
        require(word in ("true", "false"), f"{key} must be true or false, not '{value}'.")
        return word == "true"
    if hint in (int, float):
        return _number(key, value, hint)
    if isinstance(value, Mapping) and isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return from_record(hint, value)
    return str(value) if hint is str else value


def _number(key: str, value: Any, kind: type) -> int | float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    fits = math.isfinite(number) and (kind is float or number.is_integer())
    require(fits, f"{key} must be a {'whole ' * (kind is int)}number, not '{value}'.")
    return kind(number)
