"""The one merger: joins the rows of several requests for one call, and cuts a large one into pieces."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from .wire import Arrays, count_rows, take_rows

T = TypeVar("T")
Answer = Callable[[Arrays], Arrays]


def merge_key(request: Arrays) -> Hashable:
    """Returns what requests must share to be merged: all but their rows.

    A rank-0 array is a value of the whole request.
    """
    return tuple(
        (name, array.dtype, array.shape[1:], array.ndim or repr(array.item()))
        for name, array in sorted(request.items())
    )


def merge(requests: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Concatenates the rows of several requests, whether arrays or tensors."""
    if len(requests) == 1:
        return dict(requests[0])
    return {
        name: _concatenate([request[name] for request in requests]) if array.ndim else array
        for name, array in requests[0].items()
    }


def _concatenate(arrays: list[Any]) -> Any:
    if isinstance(arrays[0], np.ndarray):
        return np.concatenate(arrays)
    import torch  # A model that only runs a graph on arrays starts without it.

    return torch.cat(arrays)


def split_rows(response: Arrays, rows: Sequence[int]) -> list[Arrays]:
    for name, array in response.items():
        if array.shape[:1] != (sum(rows),):
            raise ValueError(f"output {name!r} has shape {tuple(array.shape)}, not {sum(rows)} rows")
    edges = itertools.pairwise(itertools.accumulate(rows, initial=0))
    return [{name: array[start:end] for name, array in response.items()} for start, end in edges]


def in_pieces(answer: Answer, request: Arrays, most_rows: int) -> Arrays:
    if (rows := count_rows(request)) <= most_rows:
        return answer(request)
    starts = range(0, rows, most_rows)
    return merge([answer(take_rows(request, slice(start, start + most_rows))) for start in starts])


def equal_groups(requests: Sequence[Arrays]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for index, request in enumerate(requests):
        groups.setdefault(merge_key(request), []).append(index)
    return list(groups.values())


def answer_groups(
    groups: Iterable[Sequence[int]], together: Callable[[Sequence[int]], Sequence[T]], alone: Callable[[int], T]
) -> dict[int, T | Exception]:
    """Answers each group in one call, or its members alone if that fails. Returns each answer or error by index."""
    answers: dict[int, T | Exception] = {}
    for group in groups:
        merged = answer_alone(group, together) if len(group) > 1 else None
        if merged is None or isinstance(merged, Exception):
            # An error may belong to some of the requests only; alone, each shows whether it is one of them.
            answers |= {index: answer_alone(index, alone) for index in group}
        else:
            answers.update(zip(group, merged, strict=True))
    return answers


def answer_together(requests: Sequence[Arrays], answer: Answer) -> list[Arrays | Exception]:
    """Answers requests in as few calls as their shapes allow. `answer` must treat rows independently."""

    def together(group: Sequence[int]) -> list[Arrays]:
        members = [requests[index] for index in group]
        return split_rows(answer(merge(members)), [count_rows(member) for member in members])

    answers = answer_groups(equal_groups(requests), together, lambda index: answer(requests[index]))
    return [answers[index] for index in range(len(requests))]


def answer_alone(request: Any, answer: Callable[[Any], T]) -> T | Exception:
    try:
        return answer(request)
    except Exception as error:
        return error
    except SystemExit as error:
        return RuntimeError(f"the model's code called sys.exit({error.code!r})")
