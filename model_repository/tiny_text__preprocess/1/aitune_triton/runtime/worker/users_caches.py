"""Makes `functools.lru_cache` give the user's own functions a cache without a size limit.

Only such a cache keeps its entries in a plain dict, of which each request can have its own version. It needs no limit,
as what a request adds is dropped when that ends.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from .users_code import is_users

_plain_lru_cache = functools.lru_cache


def lru_cache(maxsize: Any = 128, typed: bool = False) -> Any:
    """Takes the place of `functools.lru_cache`. A library's functions get that, unchanged."""
    if callable(maxsize):
        return lru_cache(typed=typed)(maxsize)

    def decorate(function: Callable[..., Any]) -> Any:
        code = getattr(inspect.unwrap(function), "__code__", None)
        is_unbounded = bool(maxsize) and code is not None and is_users(code.co_filename)
        return _plain_lru_cache(None if is_unbounded else maxsize, typed)(function)

    return decorate


def unbound_users_caches() -> None:
    functools.lru_cache = lru_cache
