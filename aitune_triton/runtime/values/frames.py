"""A pandas DataFrame as its columns, and back. pandas is imported only by a model that uses it."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np


def is_frame(value: Any) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def columns_of(frame: Any) -> Iterator[tuple[Any, Any, str]]:
    """Yields each column's name, its content (an array, a list of texts, or None if it is neither) and its dtype."""
    for name, column in frame.items():
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
            yield name, column.to_numpy(), str(column.dtype)
        else:
            rows = column.tolist()
            is_text = column.dtype != "category" and bool(rows) and all(isinstance(row, str) for row in rows)
            yield name, rows if is_text else None, str(column.dtype)


def frame_of(columns: Iterable[tuple[Any, Any, str]]) -> Any:
    import pandas  # type: ignore[import-untyped, import-not-found, unused-ignore]

    return pandas.DataFrame({name: pandas.Series(content, dtype=dtype) for name, content, dtype in columns})
