"""Frozen dataclasses to and from versioned JSON files."""

import dataclasses
import enum
import json
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

FORMAT_VERSION = 3
T = TypeVar("T")


class FormatError(ValueError):
    """A file is damaged, or newer than this code."""


def to_json(value: Any) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **_encode(value)}, indent=1, default=str) + "\n"


def write_json(path: Path, value: Any) -> None:
    path.write_text(to_json(value), encoding="utf-8")


def read_json(path: Path, cls: type[T]) -> T:
    try:
        data = json.loads(path.read_bytes())
        version = data["format_version"]
        if version <= FORMAT_VERSION:
            return typing.cast(T, _decode(cls, data))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FormatError(f"{path} is damaged ({type(error).__name__}: {error}). Build it again.") from error
    raise FormatError(f"{path} has format {version}; this release reads up to {FORMAT_VERSION}. Upgrade aitune-triton.")


def stored_as(name: str) -> dict[str, str]:
    """Returns metadata for a field that has another name in files."""
    return {"stored_as": name}


def stored_names(cls: Any) -> dict[str, str]:
    """Returns the name that each field of a dataclass has in files."""
    return {field.name: field.metadata.get("stored_as", field.name) for field in dataclasses.fields(cls)}


def _encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {stored: _encode(getattr(value, name)) for name, stored in stored_names(value).items()}
    if isinstance(value, dict):
        return {key: _encode(item) for key, item in value.items()}
    return [_encode(item) for item in value] if isinstance(value, tuple | list) else value


def _decode(hint: Any, data: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if data is None:
        return None
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        hints = typing.get_type_hints(hint)
        present = {name: stored for name, stored in stored_names(hint).items() if stored in data}
        return hint(**{name: _decode(hints[name], data[stored]) for name, stored in present.items()})
    if origin in (types.UnionType, typing.Union):
        return _decode(arguments[0], data)
    if origin is dict:
        return {key: _decode(arguments[1], item) for key, item in data.items()}
    if origin is tuple:
        hints_in_order = [arguments[0]] * len(data) if arguments[-1] is Ellipsis else arguments
        return tuple(_decode(item_hint, item) for item_hint, item in zip(hints_in_order, data, strict=True))
    if isinstance(hint, type) and issubclass(hint, Path | enum.Enum):
        return hint(data)
    return tuple(_decode(Any, item) for item in data) if isinstance(data, list) else data
