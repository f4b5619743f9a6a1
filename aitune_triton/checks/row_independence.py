"""Shows that a row's answer does not depend on the rows beside it, by giving it hostile neighbours."""

from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from ..records.stored_calls import size_in_bytes
from ..runtime.values.merging import answer_alone, merge, merge_key, split_rows
from ..runtime.values.wire import Array, Arrays, count_rows, take_rows
from .comparison import Compare

_MAX_KINDS = 6


def why_rows_depend(
    answer: Callable[[Arrays], Arrays], requests: Sequence[Arrays], max_rows: int, compare: Compare
) -> str | None:
    """Says how a row's answer changes with the other rows of its batch, or returns None if it does not.

    It answers rows of `requests` alone, and then beside other rows and extreme values. If the model takes none of those
    batches, nothing is shown, and that is given as the reason.
    """
    kinds: dict[Hashable, list[Arrays]] = {}
    for request in requests:
        rows = kinds.setdefault(merge_key(request), [])
        rows += [take_rows(request, slice(row, row + 1)) for row in range(min(count_rows(request), 2))]
    compared = 0
    for number, rows in enumerate(_varied([rows for rows in kinds.values() if rows])):
        # A short text shows the effect of padding best, but an empty one may show nothing.
        row = min(rows[:4], key=lambda row: (not size_in_bytes(row), size_in_bytes(row)))
        alone = answer_alone(row, answer)
        if isinstance(alone, Exception):
            continue
        longest = max(rows, key=size_in_bytes)
        batches = [[longest, row], [row, rows[-1], longest]]
        if number == 0:
            batches += [[*(rows * max_rows)[: max_rows - 1], row]]
        batches += [[row, other] if index % 2 else [other, row] for index, other in enumerate(_hostile(longest))]
        for batch in (batch for batch in batches if len(batch) <= max(max_rows, 2)):
            together = answer_alone(merge(batch), answer)
            if isinstance(together, Exception):
                continue  # The server then answers each request alone.
            try:
                parts = split_rows(together, [1] * len(batch))
            except ValueError as error:
                return str(error)
            compared += 1
            for member, part in zip(batch, parts, strict=True):
                if member is row and (problem := compare(alone, part).problem):
                    return f"a row's answer changes with the rows beside it ({problem})"
            if number == 0 and len(batch) == 2 and (name := _stretched_output(answer, batch, row, together)):
                return f"the shape of a row's {name!r} changes with the rows beside it"
    return None if compared else "the model did not take rows of different requests in one call"


def _stretched_output(
    answer: Callable[[Arrays], Arrays], pair: Sequence[Arrays], row: Arrays, together: Arrays
) -> str | None:
    """Returns an output whose shape for the neighbour of `row` changes when the two share a call.

    `row` may be the longer of the two, so that only its neighbour would be padded.
    """
    if all(array.ndim < 2 for array in together.values()):
        return None
    alone = answer_alone(pair[pair[0] is row], answer)
    if isinstance(alone, Exception):
        return None
    return next(
        (name for name in alone if name in together and alone[name].shape[1:] != together[name].shape[1:]), None
    )


def _varied(kinds: list[list[Arrays]]) -> list[list[Arrays]]:
    """Picks a few kinds of request; first those with other inputs or flags, then other sizes."""
    by_form: dict[Hashable, list[Arrays]] = {}
    for rows in kinds:
        form = tuple(
            (name, array.ndim == 0 and array.dtype.kind in "bO" and array.item()) for name, array in rows[0].items()
        )
        by_form.setdefault(form, rows)
    first = list(by_form.values())
    rest = [rows for rows in kinds if not any(rows is other for other in first)]
    return first + rest[:: max(1, len(rest) // 3)][: max(0, _MAX_KINDS - len(first))]


def _hostile(row: Arrays) -> Iterator[Arrays]:
    changes: list[tuple[str, Callable[[Array], Array]]] = [
        ("f", lambda array: (np.abs(array) + 1) * 1e3),
        ("f", lambda array: (np.abs(array) + 1) * -1e3),
        ("f", lambda array: np.full_like(array, np.nan)),
        ("fiub", np.zeros_like),
        ("iub", np.ones_like),
        ("iu", lambda array: array * 2 + 1),
    ]
    for kinds, change in changes:
        with np.errstate(all="ignore"):
            changed = {name: change(array) for name, array in row.items() if array.ndim and array.dtype.kind in kinds}
        if changed:
            yield row | changed
