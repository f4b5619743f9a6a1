"""Makes the requests that samples usually lack: other batch sizes, sizes in between, and edge values."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...records.stored_calls import size_in_bytes
from ...runtime.specs import Bound, Field, Interface, Kind
from ...runtime.values.wire import Array, Arrays
from ..loading.declared import sizes_at_bounds
from .growth import Direction

Axis = tuple[str, int]
Axes = tuple[Axis, ...]
_MAX_FORMS = 6
_MAX_FLAGS = 8
_BYTES_OF_A_TOKEN = 4


@dataclass(frozen=True)
class Probe:
    """A request that the build makes up. `EntryCall` describes its flags."""

    request: Arrays
    origin: str
    must_answer: bool = True
    typical: bool = False
    must_run: bool = False
    """The user declared its sizes, so an exception from their code is their error."""
    is_beyond: bool = False


def resize(request: Arrays, sizes: Mapping[Axis, int]) -> Arrays:
    resized = dict(request)
    for (name, axis), size in sizes.items():
        if (array := resized.get(name)) is None or not array.shape[axis]:
            continue
        repeat, index = np.divmod(np.arange(size), array.shape[axis])
        resized[name] = array = array.take(index, axis)
        # Equal rows would hide a graph that mixes them up. A mask of floats has to stay one.
        if array.dtype.kind == "f" and not ((array == 0) | (array == 1)).all():
            scale = (1 - repeat * 0.37 % 1 / 2).astype(array.dtype)
            resized[name] = array * scale.reshape([-1 if other == axis else 1 for other in range(array.ndim)])
    return resized


def sizes_of(axis: Axis, requests: Sequence[Arrays]) -> list[int | None]:
    return [request[axis[0]].shape[axis[1]] if axis[0] in request else None for request in requests]


def move_together(first: Axis, second: Axis, requests: Sequence[Arrays]) -> bool:
    pairs = [
        pair for pair in zip(sizes_of(first, requests), sizes_of(second, requests), strict=True) if None not in pair
    ]
    return all(a == b for a, b in pairs)


def one_of_each_form(requests: Sequence[Arrays]) -> list[Arrays]:
    """Picks one request for each set of inputs and flags; one that is not empty, where there is a choice."""
    forms: dict[Hashable, Arrays] = {}
    for request in sorted(
        requests, key=lambda r: not all(array.size and size_in_bytes({"": array}) for array in r.values())
    ):
        forms.setdefault(
            tuple((n, a.item() if a.dtype == bool and not a.ndim else None) for n, a in request.items()), request
        )
    return list(forms.values())[:_MAX_FORMS]


def other_flags(interface: Interface, samples: Sequence[Arrays]) -> list[Arrays]:
    """Returns the first samples with each flag set to the value that they do not have."""
    flipped = []
    for sample, field in itertools.product(samples[:2], interface.inputs):
        array = sample.get(field.name)
        if array is None:
            is_flag = field.dtype == "bool" and not field.shape
            flipped += [sample | {field.name: np.array(value)} for value in (False, True) if is_flag]
        elif array.dtype.kind in "bi" and array.size == len(np.atleast_1d(array)) and np.isin(array, (0, 1)).all():
            flipped.append(sample | {field.name: np.asarray(array == 0, array.dtype)})
    return flipped[:_MAX_FLAGS]


class ProbeMaker:
    """Varies the samples in one respect at a time."""

    def __init__(self, interface: Interface, samples: Sequence[Arrays], batch_axes: Axes, max_batch_size: int) -> None:
        self._interface = interface
        self._samples = samples
        self._batch_axes = batch_axes
        self._max_batch_size = max_batch_size
        self._ranges = self._find_ranges()

    def probes(self) -> Iterator[Probe]:
        forms = one_of_each_form(self._samples)
        for base in forms:
            yield from self._batch_sizes(base)
            yield from self._sizes(self._with_rows(base, 2))
            yield from self._declared_bounds(base)
        fullest = self._with_rows(max(forms, key=len), 2)
        for field in self._interface.inputs:
            base = self._with_rows(next((form for form in forms if field.name in form), fullest), 2)
            if field.name in base:
                yield from self._other_values(base, field)
        yield from _edge_values(fullest)

    def directions(self) -> Iterator[Direction]:
        """Yields each dynamic axis and each text, in the fullest request that has it."""
        largest_first = sorted(self._samples, key=lambda request: (-len(request), -size_in_bytes(request)))
        declared = {(bound.input, bound.axis) for bound in self._interface.bounds}
        for axes, (_, high) in self._ranges.items():
            name, index = axes[0]
            base = next(request for request in largest_first if name in request)
            if high and not declared.intersection(axes):
                yield Direction(f"axis {index} of {name!r}", high, functools.partial(self._at_size, base, axes))
        for field in self._interface.inputs:
            if field.kind in (Kind.TEXT_ROWS, Kind.STRING) and (longest := max(self._texts(field.name), key=len)):
                base = next(request for request in largest_first if field.name in request)
                request_at = functools.partial(self._with_long_text, base, field.name)
                yield Direction(f"the characters of {field.name!r}", len(longest), request_at, _BYTES_OF_A_TOKEN)

    def _at_size(self, base: Arrays, axes: Axes, size: int, rows: int) -> Arrays:
        return resize(self._with_rows(base, rows), dict.fromkeys(axes, size))

    def _with_long_text(self, base: Arrays, name: str, size: int, rows: int) -> Arrays:
        request, texts = self._with_rows(base, rows), self._texts(name)
        column = np.full(request[name].shape, _boxed(min(texts, key=len)))
        column.flat[0] = "".join(itertools.islice(itertools.cycle(f"{max(texts, key=len)} "), size)).encode()
        return request | {name: column}

    def _texts(self, name: str) -> list[str]:
        return [row.decode() for request in self._samples if name in request for row in request[name].flat] or [""]

    def _with_rows(self, request: Arrays, rows: int) -> Arrays:
        return resize(request, dict.fromkeys(self._batch_axes, min(rows, self._max_batch_size)))

    def _find_ranges(self) -> dict[Axes, tuple[int, int]]:
        groups: list[list[Axis]] = []
        for field in self._interface.inputs:
            for axis in ((field.name, index) for index in range(len(field.shape))):
                if axis not in self._batch_axes and len(set(sizes_of(axis, self._samples)) - {None}) > 1:
                    group = next((g for g in groups if move_together(g[0], axis, self._samples)), None)
                    groups.append([axis]) if group is None else group.append(axis)
        sizes = [[n for axis in group for n in sizes_of(axis, self._samples) if n is not None] for group in groups]
        return {tuple(group): (min(seen), max(seen)) for group, seen in zip(groups, sizes, strict=True)}

    def _batch_sizes(self, base: Arrays) -> Iterator[Probe]:
        alike = [r for r in self._samples if self._batch_axes and _same_but_for_rows(r, base, self._batch_axes)]
        axis_of = dict(self._batch_axes)
        pool = base | {n: np.concatenate([r[n] for r in [base, *alike]], axis_of[n]) for n in base if n in axis_of}
        if self._batch_axes:
            for rows in (1, 2, 5, self._max_batch_size):
                yield Probe(self._with_rows(pool, rows), f"batch size {min(rows, self._max_batch_size)}", typical=True)
            # Libraries take another path where no row is padded.
            yield Probe(self._with_rows(self._with_rows(base, 1), 2), "two rows of the same size")
            yield from (Probe(self._with_rows(r, 1), "one row of a sample", typical=True) for r in self._samples[:4])

    def _sizes(self, base: Arrays) -> Iterator[Probe]:
        """Yields probes at the ends and the middle of each range of sizes in the samples, and at sizes 1 to 3 below it.

        Where several axes were always equal, it also makes each in turn shorter than the others.
        """
        for end, word in enumerate(("smallest", "largest")):
            sized = resize(base, {axis: limits[end] for axes, limits in self._ranges.items() for axis in axes})
            if self._ranges:
                for rows in (1, self._max_batch_size):
                    yield Probe(self._with_rows(sized, rows), f"the {word} sizes at batch size {rows}")
        for axes, (low, high) in self._ranges.items():
            name, index = axes[0]
            for size in (low, (low + high) // 2, (low + high) // 2 + 1, high):
                yield Probe(resize(base, dict.fromkeys(axes, size)), f"size {size} on axis {index} of {name!r}")
            for size, rows in ((size, rows) for size in (1, 2, 3) if size < low for rows in (1, 2)):
                origin = f"size {size} on axis {index} of {name!r} at batch size {rows}"
                yield Probe(self._at_size(base, axes, size, rows), origin, must_answer=False, is_beyond=True)
            # Code that treats odd and even sizes apart needs a second graph, with a range as wide as the first.
            if high - low > 3:
                for size, rows in ((low + 1, self._max_batch_size), (high - 1, 1)):
                    sized = self._with_rows(resize(base, dict.fromkeys(axes, size)), rows)
                    yield Probe(sized, f"size {size} on axis {index} of {name!r} at batch size {rows}")
            # Axes may have been equal in the samples by chance.
            if 1 < len(axes) <= 8:
                for axis in axes:
                    sizes = dict.fromkeys(axes, high) | {axis: max(low, 2) if high > 2 else low}
                    uneven = {name: _with_a_zero(array) for name, array in resize(base, sizes).items()}
                    yield Probe(uneven, f"axis {axis[1]} of {axis[0]!r} shorter than its peers")

    def _declared_bounds(self, base: Arrays) -> Iterator[Probe]:
        bounds = self._interface.bounds
        for by_label in sizes_at_bounds(bounds):
            sizes = {axis: self._size_at(bound, by_label) for bound in bounds for axis in self._peers_of(bound)}
            sizes |= {(bound.input, bound.axis): self._size_at(bound, by_label) for bound in bounds}
            yield Probe(resize(base, sizes), f"the declared sizes {by_label}", must_run=True)

    def _size_at(self, bound: Bound, by_label: Mapping[str, int]) -> int:
        size = by_label[bound.label]
        return min(size, self._max_batch_size) if (bound.input, bound.axis) in self._batch_axes else size

    def _peers_of(self, bound: Bound) -> Axes:
        return next((axes for axes in (self._batch_axes, *self._ranges) if (bound.input, bound.axis) in axes), ())

    def _other_values(self, base: Arrays, field: Field) -> Iterator[Probe]:
        """Yields probes with other values for one number, flag or text, within the samples' range and beyond it."""
        name, array = field.name, base[field.name]
        if field.kind == Kind.NUMBER:
            seen = [request[name].item() for request in self._samples if name in request]
            low, high = min(seen), max(seen)
            values = {
                "bool": (False, True),
                "int64": (max(low - 1, min(low, 1)), high + 1, high * 2),
                "float64": (low / 2, high * 2),
            }
            for value in values[field.dtype]:
                yield Probe(
                    base | {name: np.array(value, array.dtype)},
                    f"{name} = {value}",
                    must_answer=field.dtype == "bool",
                    is_beyond=field.dtype != "bool",
                )
        elif field.kind in (Kind.TEXT_ROWS, Kind.STRING):
            rows = self._texts(name)
            shortest, longest = min(rows, key=len), max(rows, key=len)
            texts = {"shortest": shortest, "half the longest": longest[: len(longest) // 2], "longest": longest}
            texts |= {"empty": "", "one-letter": "a"}
            for word, text in texts.items():
                single = self._with_rows(base, 1)
                single[name] = np.full(single[name].shape, None)
                single[name][...] = _boxed(text)
                is_within = len(shortest) <= len(text) <= len(longest)
                yield Probe(single, f"{word} text in {name!r}", is_within, is_beyond=bool(text) and not is_within)
            if array.ndim and len(array) > 1:
                mixed = np.array([shortest.encode(), *[longest.encode()] * (len(array) - 1)], dtype=object)
                yield Probe(base | {name: mixed}, f"short and long text in {name!r}")


def _with_a_zero(array: Array) -> Array:
    """Puts a zero into an array of ones. A library skips a mask that is all ones, and so would take one of any size."""
    if array.ndim < 2 or not array.size or array.dtype == object or (array != 1).any():
        return array
    marked = array.copy()
    marked.flat[-1] = 0
    return marked


def _boxed(text: str) -> Array:
    return np.array(text.encode(), dtype=object)


def _same_but_for_rows(request: Arrays, base: Arrays, batch_axes: Axes) -> bool:
    one_row = dict.fromkeys(batch_axes, 1)
    shapes = [{name: array.shape for name, array in resize(r, one_row).items()} for r in (request, base)]
    return request is not base and shapes[0] == shapes[1]


def _edge_values(base: Arrays) -> Iterator[Probe]:
    """Yields probes with other tensor values: changed signs, larger numbers, all true, and rows or padding of zeros."""

    def last_row_zero(array: Array) -> Array:
        return np.concatenate([array[:-1], np.zeros_like(array[-1:])])

    def second_half_zero(array: Array) -> Array:
        return np.where(np.arange(array.shape[-1]) < (array.shape[-1] + 1) // 2, array, np.zeros_like(array))

    for_all: dict[str, tuple[str, Callable[[Array], Array]]] = {
        "negated": ("f", np.negative),
        "four times as large": ("f", lambda array: array * 4),
        "all negative": ("f", lambda array: -np.abs(array)),
        "all positive": ("f", np.abs),
        "all true": ("b", np.ones_like),
    }
    tensors = {name: array for name, array in base.items() if array.ndim and array.size and array.dtype != object}
    for words, (kinds, change) in for_all.items():
        if changed := {name: change(array) for name, array in tensors.items() if array.dtype.kind in kinds}:
            yield Probe(base | changed, f"values {words}", must_answer=False)
    for name, array in itertools.islice(tensors.items(), 8):
        yield Probe(base | {name: last_row_zero(array)}, f"a row of zeros in {name!r}", must_answer=False)
        if array.dtype.kind != "f":
            yield Probe(base | {name: second_half_zero(array)}, f"{name!r} padded with zeros", must_answer=False)
