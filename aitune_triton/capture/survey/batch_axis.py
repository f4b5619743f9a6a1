"""Finds the batch axis by trying other sizes."""

from collections.abc import Callable, Iterator, Sequence

from ...checks.comparison import Compare
from ...checks.row_independence import why_rows_depend
from ...runtime.values.merging import answer_alone
from ...runtime.values.wire import Arrays
from .probes import Axes, move_together, one_of_each_form, resize

Answer = Callable[[Arrays], Arrays]


def find_batch_axes(answer: Answer, samples: Sequence[Arrays], compare: Compare) -> Axes:
    """Returns the first axes that can be resized and have independent rows; else the first that can be resized."""
    resizable: list[Axes] = []
    for axes in dict.fromkeys(_candidates(samples)):
        if any(set(axes) < set(more) for more in resizable):
            continue  # It would work only by broadcasting the others, which would then be held to one row.
        bases = [base for base in one_of_each_form(samples) if any(name in base for name, _ in axes)]
        answers = [[answer_alone(resize(base, dict.fromkeys(axes, rows)), answer) for rows in (2, 3)] for base in bases]
        if any(isinstance(outcome, Exception) for pair in answers for outcome in pair):
            continue
        two, three = answers[0]
        assert isinstance(two, dict)
        assert isinstance(three, dict)
        if _rows_are_independent(answer, bases[0], axes, two, three, compare):
            return axes
        resizable.append(axes)
    return next((axes for axes in resizable if not any(axis for _, axis in axes)), ())


def _candidates(samples: Sequence[Arrays]) -> Iterator[Axes]:
    ranks = {name: array.ndim for request in samples for name, array in request.items() if array.ndim}
    for order in ((0,), (1, 0), (0, 1)):
        for leader in [(name, order[0]) for name, rank in ranks.items() if rank > order[0]][:4]:
            matches = {
                name: [axis for axis in order if axis < rank and move_together(leader, (name, axis), samples)]
                for name, rank in ranks.items()
            }
            yield tuple((name, axes[0]) for name, axes in matches.items() if axes)
            yield (leader,)


def _rows_are_independent(
    answer: Answer, base: Arrays, axes: Axes, two: Arrays, three: Arrays, compare: Compare
) -> bool:
    """Tells whether every output has a row for each row along `axes`, which the other rows do not change.

    `two` and `three` are the answers to `base` at those numbers of rows. They show each output's batch axis.
    """
    input_axes = {name: axis for name, axis in axes if name in base}
    output_axes = {}
    for name, array in two.items():
        sizes = list(zip(array.shape, three[name].shape, strict=False)) if name in three else []
        if (2, 3) not in sizes:
            return False
        output_axes[name] = sizes.index((2, 3))

    def rows_first(rows: Arrays) -> Arrays:
        answered = answer(base | {name: rows[name].swapaxes(0, axis) for name, axis in input_axes.items()})
        return {name: answered[name].swapaxes(0, axis) for name, axis in output_axes.items()}

    request = resize(base, dict.fromkeys(axes, 2))
    return (
        why_rows_depend(rows_first, [{n: request[n].swapaxes(0, a) for n, a in input_axes.items()}], 3, compare) is None
    )
