"""Tries what the signature declares and the samples do not show: lists of other lengths, and options."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...checks.comparison import Compare
from ...errors import BadInputError
from ...records.stored_calls import SEED
from ...runtime.specs import Interface, Kind
from ...runtime.values.leaves import LIST_KINDS
from ...runtime.values.streams import responses_in
from ...runtime.values.wire import Arrays
from .probes import Axes, Probe, resize, sizes_of

SeededAnswer = Callable[[Arrays, int], Arrays]

_ROWS = 3
_MAX_OPTIONS = 8
_OPTION_VALUES = {"bool": (False, True), "int64": (2, 3), "float64": (0.5,)}


def without_free_lists(axes: Axes, interface: Interface, samples: Sequence[Arrays], answer: SeededAnswer) -> Axes:
    """Takes out of the batch axes each annotated list that has as many items as the rows only by chance.

    `stop=["."]` beside one prompt looks like a column. It is none if a shorter and a longer one leave the rows of the
    answer as they are.
    """
    for field in interface.inputs:
        axis = (field.name, 0)
        if field.kind not in LIST_KINDS or axis not in axes or len(axes) == 1:
            continue
        # Only an annotation gives a list any length when all samples give it the same.
        if field.shape != (-1,) or len(set(sizes_of(axis, samples)) - {None}) > 1:
            continue
        base = resize(next(sample for sample in samples if field.name in sample), dict.fromkeys(axes, _ROWS))
        answers = [_answer_or_none(answer, resize(base, {axis: length})) for length in (_ROWS - 1, _ROWS + 1)]
        if all(arrays and all(array.shape[:1] == (_ROWS,) for array in arrays.values()) for arrays in answers):
            axes = tuple(other for other in axes if other != axis)
    return axes


def option_probes(
    interface: Interface, samples: Sequence[Arrays], answer: SeededAnswer, compare: Compare, streams: bool
) -> Iterator[Probe]:
    """Yields the settings of options that no sample gives, if they add an output or change the shape of one.

    The entry's config has to list those outputs. Other settings teach the build nothing, and so are not kept.
    """

    def shapes(arrays: Arrays) -> set[tuple[str, tuple[int, ...]]]:
        return {(name, array.shape) for response in responses_in(arrays, streams) for name, array in response.items()}

    given = {name for sample in samples for name in sample}
    options = [field for field in interface.inputs if field.kind == Kind.NUMBER and field.name not in given]
    known = shapes(answer(samples[0], SEED)) if options else set()
    for field in options[:_MAX_OPTIONS]:
        for value in _OPTION_VALUES[field.dtype]:
            request = samples[0] | {field.name: np.array(value, field.dtype)}
            arrays = _answer_or_none(answer, request)
            if arrays is None or shapes(arrays) <= known:
                continue
            # An answer that is random only with this option could not be checked on the server.
            with_another_seed = _answer_or_none(answer, request, SEED + 1)
            if with_another_seed is not None and not compare(arrays, with_another_seed).problem:
                known |= shapes(arrays)
                yield Probe(request, f"{field.name} = {value}", must_answer=False, is_beyond=True)


def _answer_or_none(answer: SeededAnswer, request: Arrays, seed: int = SEED) -> Arrays | None:
    try:
        return answer(request, seed)
    except BadInputError:
        return None
