"""Tells from the answered calls whether an entry can batch, and whether requests can be merged."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from ...checks.comparison import Compare
from ...checks.row_independence import why_rows_depend
from ...records.stored_calls import EntryCall
from ...runtime.specs import Field
from ...runtime.values.merging import merge_key
from ...runtime.values.streams import responses_in
from ...runtime.values.wire import Arrays, count_rows
from .probes import Axes


def why_no_batch(
    inputs: Sequence[Field], outputs: Mapping[str, Field], axes: Axes, calls: Sequence[EntryCall], streams: bool
) -> str | None:
    """Says why axis 0 of the inputs and outputs is not what Triton takes for a batch."""
    if not axes:
        return "no axis of the inputs can be resized as a batch"
    for field in inputs:
        if field.shape and (field.name, 0) not in axes:
            return f"axis 0 of input {field.name!r} is not the batch axis"
    for call in calls:
        if not (rows := count_rows(call.request)):
            return f"{call.origin} has no rows, which Triton refuses in a model that batches"
        for response in responses_in(call.answer, streams):
            for name, array in response.items():
                if array.shape[:1] != (rows,) or array.ndim != len(outputs[name].shape):
                    return f"output {name!r} does not have one row for each row of the request"
    return None


def why_merging_changes_answers(
    answer: Callable[[Arrays], Arrays], calls: Sequence[EntryCall], max_rows: int, compare: Compare
) -> str | None:
    if max_rows == 1:
        return "the largest batch is one row"
    if reason := why_rows_depend(answer, [call.request for call in calls], max_rows, compare):
        return reason
    if name := _output_sized_by_values(calls):
        return f"the shape of output {name!r} depends on the values of the rows"
    return None


def _output_sized_by_values(calls: Sequence[EntryCall]) -> str | None:
    """Names an output of which, merged, each row would get the size of its largest neighbour."""
    shapes: dict[tuple[Hashable, str], tuple[int, ...]] = {}
    for call in calls:
        for name, array in call.answer.items():
            if shapes.setdefault((merge_key(call.request), name), array.shape[1:]) != array.shape[1:]:
                return name
    return None
