"""Reads type annotations, as far as they describe what a client can send."""

import collections.abc
import sys
import types
import typing
from typing import Any

from ...runtime.specs import Node
from ...runtime.values.json_types import ANY
from ...runtime.values.signatures import own_annotations

_LIST_CLASSES = (
    list,
    collections.abc.Sequence,
    collections.abc.MutableSequence,
    collections.abc.Collection,
    collections.abc.Iterable,
)
_DICT_CLASSES = (dict, collections.abc.Mapping, collections.abc.MutableMapping)
_JSON_SCALARS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
# A type may refer to itself. Below this depth, any JSON value passes.
_MAX_TYPE_DEPTH = 6


def resolve(annotation: Any, namespace: dict[str, Any]) -> Any:
    """Evaluates what is written as text in an annotation. Gives `Any` if only a type checker could."""
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, namespace)["value"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Any


def member_hints(cls: type) -> dict[str, Any]:
    """Gives the annotation of each field of a dataclass or a TypedDict."""
    hints = {}
    for base in reversed(cls.__mro__):
        namespace = getattr(sys.modules.get(base.__module__), "__dict__", {})
        for name, annotation in own_annotations(base).items():
            hints[name] = resolve(annotation, namespace)
    return hints


def alternatives(hint: Any) -> list[Any]:
    """Lists the types that a hint allows: the members of a union, or the types of a Literal's values."""
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return [option for member in typing.get_args(hint) for option in alternatives(member)]
    if origin is typing.Literal:
        return list(dict.fromkeys(map(type, typing.get_args(hint))))
    if isinstance(hint, typing.NewType):
        return alternatives(hint.__supertype__)
    if type(hint).__name__ == "TypeAliasType":  # Python 3.12's `type` statement.
        return alternatives(hint.__value__)
    return [hint]


def list_item(hint: Any) -> Any | None:
    """Gives the type of the items if the hint allows a list, and None otherwise."""
    return _last_argument(hint, _LIST_CLASSES)


def dict_member(hint: Any, key: object) -> Any:
    """Gives the type that a dict of this hint holds under `key`."""
    for option in alternatives(hint):
        if _is_typed_dict(option):
            return member_hints(option).get(str(key), Any)
    return _last_argument(hint, _DICT_CLASSES) or Any


def json_type(hint: Any, depth: int = 0) -> Node | None:
    """Translates a hint for `json_types`. Gives None if JSON cannot carry any value of it."""
    if depth > _MAX_TYPE_DEPTH:
        return ANY
    translated = (_json_type_of_one(option, depth + 1) for option in alternatives(hint))
    options = tuple(dict.fromkeys(option for option in translated if option))
    if len(options) > 1:
        return ("union", options)
    return options[0] if options else None


def _json_type_of_one(hint: Any, depth: int) -> Node | None:
    if hint is Any or hint is object:
        return ANY
    if isinstance(hint, type) and hint in _JSON_SCALARS:
        return (_JSON_SCALARS[hint],)
    if _is_typed_dict(hint):
        members = member_hints(hint).items()
        # Python counts a key as required if its `NotRequired` is written as text.
        written = own_annotations(hint)
        required = {key for key in hint.__required_keys__ if "NotRequired" not in str(written[key])}
        return ("record", tuple((key, json_type(member, depth) or ANY, key in required) for key, member in members))
    for form, classes in (("array", _LIST_CLASSES), ("object", _DICT_CLASSES)):
        if (member := _last_argument(hint, classes)) is not None:
            inner = json_type(member, depth)
            return (form, inner) if inner else None
    return None


def _last_argument(hint: Any, classes: tuple[type, ...]) -> Any | None:
    for option in alternatives(hint):
        if (typing.get_origin(option) or option) in classes:
            arguments = typing.get_args(option)
            return arguments[-1] if arguments else Any
    return None


def _is_typed_dict(hint: Any) -> bool:
    # Not `typing.is_typeddict`, which misses those of typing_extensions.
    return isinstance(hint, type) and hasattr(hint, "__required_keys__")
