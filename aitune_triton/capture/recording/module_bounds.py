"""Holds a module's recorded calls to its declared sizes, and adds calls at the bounds."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from ...errors import BadInputError, UserCodeError, user_code
from ...records.capture import CallGroup, RecordedCall, Recording
from ...records.inspection import display_path
from ...runtime.specs import Bound
from ...runtime.values.calls import Binder, rebuild_call
from ...runtime.values.class_names import ClassTable
from ...runtime.values.refusal import RefusedError
from ...runtime.values.signatures import signature_of
from ...runtime.values.wire import check_bounds
from ..loading.declared import Declared, resolve_bounds, sizes_at_bounds


def apply_declared(recording: Recording, declared: Declared, classes: ClassTable) -> Recording:
    """Drops the probes that are outside `dynamic_shapes`, and adds calls at its bounds."""
    names = {name for group in recording.groups for name in group.tensor_names}
    if recording.obstacle:
        return recording
    if unknown := declared.modules.get(recording.path, {}).keys() - names:
        raise BadInputError(
            f"dynamic_shapes names '{recording.path}.{min(unknown)}', which matches no input. "
            f"That module was called with {sorted(names)}."
        )
    groups = []
    for group in recording.groups:
        shapes = [dict(zip(group.tensor_names, call.shapes, strict=True)) for call in group.calls]
        bounds = resolve_bounds(declared.for_module(recording.path), shapes, 0)
        calls = [call for call, seen in zip(group.calls, shapes, strict=True) if _fits(call, seen, bounds, recording)]
        if calls:
            added = [_resized(group, sizes, bounds) for sizes in sizes_at_bounds(bounds)]
            for call in added:
                _run(recording, group, call, classes)
            groups.append(replace(group, calls=(*calls, *added), bounds=bounds))
    return replace(recording, groups=tuple(groups))


def with_other_batch_sizes(recording: Recording, largest: int, classes: ClassTable) -> Recording:
    """Adds calls of other batch sizes, for a recording that no entry model could resize.

    Axis 0 is taken as the batch wherever the module lets it.
    """
    groups = []
    for group in recording.groups:
        leading = {
            name: shape[0] for name, shape in zip(group.tensor_names, group.calls[0].shapes, strict=True) if shape
        }
        rows = next(iter(leading.values()), 0)
        bounds = [Bound(name, 0, "batch", 1, largest) for name, size in leading.items() if size == rows > 0]
        if not bounds:
            groups.append(group)
            continue
        added = []
        for size in sorted({min(size, largest) for size in (1, 2, 5, largest)}):
            with contextlib.suppress(UserCodeError):
                call = _resized(group, {"batch": size}, bounds)
                _run(recording, group, call, classes)
                added.append(call)
        groups.append(replace(group, calls=(*group.calls, *added)))
    return replace(recording, groups=tuple(groups))


def _run(recording: Recording, group: CallGroup, call: RecordedCall, classes: ClassTable) -> None:
    group.enter_state()
    with torch.no_grad(), user_code(f"in module {display_path(recording.path)!r} on {call.origin}"):
        arguments = rebuild_call(group.signature, call.tensors(), call.numbers, classes)
        Binder(signature_of(recording.module.forward)).call(recording.module.forward, arguments)


def _fits(
    call: RecordedCall, shapes: Mapping[str, Sequence[int]], bounds: Sequence[Bound], recording: Recording
) -> bool:
    try:
        check_bounds(shapes, bounds)
    except RefusedError as error:
        if call.origin.startswith("sample"):
            where = f"In module {display_path(recording.path)!r}, {call.origin}"
            raise BadInputError(f"{where} is outside dynamic_shapes: {error}.") from None
        return False
    return True


def _resized(group: CallGroup, by_label: Mapping[str, int], bounds: Sequence[Bound]) -> RecordedCall:
    """Makes a call of the given sizes. Axes that always moved with a declared one are resized with it."""
    base = group.calls[0]
    sizes: dict[tuple[int, int], int] = {}
    for bound in bounds:
        declared = (group.tensor_names.index(bound.input), bound.axis)
        series = [call.shapes[declared[0]][bound.axis] for call in group.calls]
        for tensor, shape in enumerate(base.shapes):
            for axis in range(len(shape)):
                if len(set(series)) > 1 and series == [call.shapes[tensor][axis] for call in group.calls]:
                    sizes.setdefault((tensor, axis), by_label[bound.label])
        sizes[declared] = by_label[bound.label]
    return base.resized(sizes, f"the declared sizes {dict(by_label)}")
