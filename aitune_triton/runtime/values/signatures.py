"""Reads signatures and annotations on every version of Python.

From 3.14 an annotation is evaluated only when it is read, and so may name what only a type checker imports.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Returns a function's signature. An annotation that cannot be evaluated is left as a forward reference."""
    if sys.version_info >= (3, 14):
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def own_annotations(cls: type) -> dict[str, Any]:
    """Returns the annotations of a class, without those of its bases."""
    if sys.version_info >= (3, 14):
        return inspect.get_annotations(cls, format=Format.FORWARDREF)
    return inspect.get_annotations(cls)
