"""Holds a JSON value to the type that the user's annotation declares for it.

A type is a `Node`, so that it can be stored:

    ("any",)  ("null",)  ("boolean",)  ("integer",)  ("number",)  ("string",)
    ("array", item)  ("object", value)  ("record", ((key, type, is_required), ...))  ("union", (type, ...))
"""

from typing import Any

from ..specs import Node

ANY: Node = ("any",)

_CLASSES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
    "record": (dict,),
}


def find_mismatch(value: Any, declared: Node, path: str) -> str | None:
    """Says where `value` departs from its type, or returns None if it does not."""
    form = declared[0]
    if form == "any":
        return None
    options = declared[1] if form == "union" else (declared,)
    problems = [
        _find_mismatch_inside(value, option, path)
        for option in options
        if option == ANY or type(value) in _CLASSES[option[0]]
    ]
    if not problems:
        expected = " or ".join(dict.fromkeys(option[0].replace("record", "object") for option in options))
        actual = next((name for name, classes in _CLASSES.items() if type(value) in classes), type(value).__name__)
        return f"{path} must be of type {expected}, not {actual}"
    return None if None in problems else problems[0]


def _find_mismatch_inside(value: Any, declared: Node, path: str) -> str | None:
    form = declared[0]
    if form == "array":
        members = [(item, declared[1], f"{path}[{index}]") for index, item in enumerate(value)]
    elif form == "object":
        members = [(item, declared[1], f"{path}.{key}") for key, item in value.items()]
    elif form == "record":
        for key, _, is_required in declared[1]:
            if is_required and key not in value:
                return f"{path} has no {key!r}"
        members = [(value[key], member, f"{path}.{key}") for key, member, _ in declared[1] if key in value]
    else:
        return None
    for member in members:
        if problem := find_mismatch(*member):
            return problem
    return None
