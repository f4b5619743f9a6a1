"""The entries that a library made for a model in its own tables. They are saved with the model, and made again."""

import functools
import importlib
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

Place = tuple[str, ...]
"""The name of a Python module, and then of the attributes that lead from it to a value."""


@dataclass(frozen=True)
class Registration:
    """Some entries of one global dict."""

    place: Place
    entries: dict[Any, Any]

    def apply(self) -> None:
        table: Any = functools.reduce(getattr, self.place[1:], importlib.import_module(self.place[0]))
        # Past the table's own methods, as these are the keys in the form in which it stores them.
        base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
        for key, value in self.entries.items():
            if not dict.__contains__(table, key):
                base.__setitem__(table, key, value)
