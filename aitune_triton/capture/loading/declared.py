"""Reads `dynamic_shapes`."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import BadInputError
from ...runtime.declared_shapes import BatchDim, DynamicDim
from ...runtime.pipeline import Pipeline
from ...runtime.specs import Bound
from ...runtime.values.signatures import signature_of

Axes = dict[int, DynamicDim]
Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Declared:
    """The axes that `dynamic_shapes` names."""

    entry: dict[str, Axes]
    modules: dict[str | None, dict[str, Axes]]
    """By module path. Under None: arguments named without a module, for each module that takes them."""

    def for_module(self, path: str) -> dict[str, Axes]:
        """Returns the declared axes of a module's arguments."""
        return self.modules.get(None, {}) | self.modules.get(path, {})

    @property
    def max_batch_size(self) -> int | None:
        every = [*self.entry.values(), *(axes for table in self.modules.values() for axes in table.values())]
        return next((d.max for axes in every for d in axes.values() if isinstance(d, BatchDim) and d.max), None)


def read_declared(dynamic_shapes: Any, pipeline: Pipeline, input_names: Sequence[str]) -> Declared:
    """Checks `dynamic_shapes`, and assigns each of its names to an input of the entry or of a module."""
    declared = Declared({}, {})
    signatures = {path: signature_of(found.module.forward) for path, found in pipeline.modules.items()}
    for name, axes in _flatten({} if dynamic_shapes is None else dynamic_shapes, ""):
        if name in input_names:
            declared.entry[name] = axes
            continue
        owners = [p for p in signatures if name.startswith(f"{p}.") and _takes(signatures[p], name[len(p) + 1 :], True)]
        if owners:
            path = max(owners, key=len)
            declared.modules.setdefault(path, {})[name[len(path) + 1 :]] = axes
        elif any(_takes(signature, name, False) for signature in (pipeline.signature_of("run"), *signatures.values())):
            declared.modules.setdefault(None, {})[name] = axes
        else:
            raise BadInputError(
                f"dynamic_shapes names {name!r}, which matches no input. Use one of {list(input_names)}, "
                "or a module's path and its argument, such as 'encoder.input_ids'."
            )
    return declared


def _takes(signature: inspect.Signature, path: str, as_any_keyword: bool) -> bool:
    any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    return path.split(".")[0] in signature.parameters or (any_keyword and as_any_keyword)


def _flatten(value: Any, path: str) -> Iterator[tuple[str, Axes]]:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        for key, item in value.items():
            yield from _flatten(item, f"{path}.{key}" if path else key)
        return
    axes = dict(enumerate(value)) if isinstance(value, list | tuple) else value
    if not (path and isinstance(axes, dict) and all(isinstance(dim, DynamicDim | int | None) for dim in axes.values())):
        raise BadInputError(
            f"dynamic_shapes{f'[{path!r}]' if path else ''} cannot be read. It maps an input's name to a tuple "
            "with one item an axis: BatchDim(...), DynamicDim(...), or None to go by the samples."
        )
    yield path, {axis: dim for axis, dim in axes.items() if isinstance(dim, DynamicDim)}


def resolve_bounds(declared: Mapping[str, Axes], seen: Sequence[Shapes], max_batch_size: int) -> tuple[Bound, ...]:
    """Returns the bounds of the inputs that occur in `seen`. An open maximum becomes the largest size seen."""
    bounds = []
    for name, axes in declared.items():
        shapes = [shapes[name] for shapes in seen if name in shapes]
        if not shapes:
            continue
        for axis, dim in axes.items():
            if not 0 <= axis < len(shapes[0]):
                raise BadInputError(
                    f"dynamic_shapes declares axis {axis} of {name!r}, which has {len(shapes[0])} axes."
                )
            largest = max(dim.min, *(shape[axis] for shape in shapes))
            if isinstance(dim, BatchDim):
                largest = max(largest, max_batch_size)
            bounds.append(Bound(name, axis, dim.name, dim.min, dim.max or largest))
    return tuple(bounds)


def sizes_at_bounds(bounds: Sequence[Bound]) -> Iterator[dict[str, int]]:
    """Yields sizes to test, by label: all least, all greatest, and each greatest while the others are least."""
    low = {b.label: max(other.low for other in bounds if other.label == b.label) for b in bounds}
    high = {b.label: min(other.high for other in bounds if other.label == b.label) for b in bounds}
    if bounds:
        yield from (low, high, *(low | {label: size} for label, size in high.items()))
