"""Answering several waiting requests with one call, where the build showed that rows are independent."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..values.wire import Arrays, count_rows

Concatenate = Callable[[Any], Any]
"""NumPy's or PyTorch's: all else here works on arrays and tensors alike."""


def merge_key(request: Arrays) -> Hashable:
    """Requests merge when they agree in all but their rows. A rank-0 array is a value of the whole request."""
    return tuple((name, array.shape[1:], array.ndim or repr(array.item())) for name, array in sorted(request.items()))


def merge(requests: Sequence[Mapping[str, Any]], concatenate: Concatenate = np.concatenate) -> dict[str, Any]:
    return {
        name: concatenate([request[name] for request in requests]) if array.ndim else array
        for name, array in requests[0].items()
    }


def split_rows(response: Arrays, rows: Sequence[int]) -> list[Arrays]:
    for name, array in response.items():
        if array.shape[:1] != (sum(rows),):
            raise ValueError(f"output {name!r} has shape {array.shape}, not {sum(rows)} rows")
    edges = itertools.pairwise(itertools.accumulate(rows, initial=0))
    return [{name: array[start:end] for name, array in response.items()} for start, end in edges]


def equal_groups(requests: Mapping[int, Arrays]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for index, request in requests.items():
        groups.setdefault(merge_key(request), []).append(index)
    return list(groups.values())


def answer_together(
    requests: Sequence[Arrays], answer: Callable[[Arrays], Arrays], concatenate: Concatenate = np.concatenate
) -> list[Arrays | Exception]:
    """Each request's own answer or error."""
    if len(requests) == 1:
        return [answer_alone(requests[0], answer)]
    answers: dict[int, Arrays | Exception] = {}
    for indices in equal_groups(dict(enumerate(requests))):
        answers.update(zip(indices, _answer_group([requests[i] for i in indices], answer, concatenate), strict=True))
    return [answers[index] for index in range(len(requests))]


def answer_alone(request: Arrays, answer: Callable[[Arrays], Arrays]) -> Arrays | Exception:
    try:
        return answer(request)
    except Exception as error:
        return error


def _answer_group(
    group: Sequence[Arrays], answer: Callable[[Arrays], Arrays], concatenate: Concatenate
) -> Sequence[Arrays | Exception]:
    if len(group) == 1:
        return [answer_alone(group[0], answer)]
    try:
        return split_rows(answer(merge(group, concatenate)), [count_rows(request) for request in group])
    except Exception:
        # The error belongs to some of the requests only; alone, each shows whether it is one of them.
        return [answer_alone(request, answer) for request in group]
