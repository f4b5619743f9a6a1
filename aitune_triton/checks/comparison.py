"""Whether an answer is PyTorch's answer."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import user_code
from ..records.tolerance import Tolerance
from ..runtime.specs import Interface, Kind
from ..runtime.values.class_names import ClassTable
from ..runtime.values.streams import responses_in
from ..runtime.values.wire import Array, Arrays


@dataclass(frozen=True)
class Difference:
    """The largest error between two answers, and why they disagree, if they do."""

    largest: float = 0.0
    problem: str | None = None
    has_other_tokens: bool = False
    """The integers or the text differ, and the tolerance allows for that."""


Compare = Callable[[Arrays, Arrays], Difference]


def compare(
    expected: Arrays, actual: Arrays, tolerance: Tolerance | None, json_names: Collection[str] = (), inner: bool = False
) -> Difference:
    """Compares two answers, output by output.

    Without a tolerance, values may differ freely. For `inner` tensors, `atol` grows with magnitudes above 1.
    """
    if expected.keys() != actual.keys():
        return Difference(0, f"the outputs are {sorted(actual)}, but PyTorch's are {sorted(expected)}")
    largest = 0.0
    for name, want in expected.items():
        got = actual[name]
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            forms = [f"{array.dtype}{list(array.shape)}" for array in (got, want)]
            return Difference(largest, f"{name!r} is {forms[0]}, but PyTorch's is {forms[1]}")
        if name in json_names:
            (want_rest, want), (got_rest, got) = _floats_apart(want), _floats_apart(got)
            if want_rest != got_rest:
                if tolerance is None:
                    continue
                return Difference(largest, f"{name!r} differs from PyTorch's in more than its floats")
        if want.dtype.kind != "f":
            if tolerance is not None and (wrong := np.count_nonzero(want != got)):
                return Difference(largest, f"{name!r} differs from PyTorch's in {wrong} of {want.size} values")
            continue
        finite = np.isfinite(want)
        if not (np.isfinite(got) == finite).all() or not np.array_equal(want[~finite], got[~finite], equal_nan=True):
            return Difference(largest, f"{name!r} differs from PyTorch's in where it is NaN or infinite")
        wide = np.promote_types(want.dtype, np.float32)
        errors, sizes = np.abs(got[finite].astype(wide) - want[finite]), np.abs(want[finite].astype(wide))
        largest = max(largest, float(errors.max(initial=0)))
        if tolerance is not None and (errors > _atol(tolerance, sizes, inner) + tolerance.rtol * sizes).any():
            return Difference(largest, f"{name!r} differs from PyTorch's by up to {errors.max():.3g}")
    return Difference(largest)


def has_other_tokens(expected: Arrays, actual: Arrays, tolerance: Tolerance | None) -> bool:
    """Tells whether two answers differ in their integers or text, under a tolerance that allows for near ties."""
    if tolerance is None or tolerance.min_equal_share is None:
        return False
    want, got = (
        {name: array for name, array in side.items() if array.dtype.kind != "f"} for side in (expected, actual)
    )
    return compare(want, got, tolerance).problem is not None


def compare_answers(
    expected: Arrays, actual: Arrays, tolerance: Tolerance | None, json_names: Collection[str]
) -> Difference:
    """Compares two whole answers that are not streams."""
    if has_other_tokens(expected, actual, tolerance):
        return Difference(0, _compare_forms(expected, actual, False, json_names).problem, has_other_tokens=True)
    return compare(expected, actual, tolerance, json_names)


def _atol(tolerance: Tolerance, sizes: Array, inner: bool) -> float:
    # Masks are often the lowest float; they say nothing about the size of the other values.
    magnitude = float(sizes[sizes < 1e8].max(initial=0))
    return tolerance.atol * (magnitude if tolerance.scaled else max(magnitude, 1) if inner else 1)


def _floats_apart(rows: Array) -> tuple[list[Any], Array]:
    """Splits JSON rows into their floats and all the rest.

    All but the floats, and the floats. An object's members go by their keys, whatever their order.
    """
    floats: list[float] = []

    def visit(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: visit(value[key]) for key in sorted(value)}
        if isinstance(value, list):
            return [visit(item) for item in value]
        if isinstance(value, float):
            floats.append(value)
            return float
        return type(value), value  # Python takes `true` for 1.

    return [visit(json.loads(row)) for row in rows.flat], np.array(floats, dtype=np.float64)


def json_keys(answer: Arrays, json_outputs: Collection[str], streams: bool) -> Collection[str]:
    return {key for key in answer if key.partition("/")[2] in json_outputs} if streams else json_outputs


@dataclass(frozen=True)
class Judge:
    """Compares whole answers: by the user's `accept` if there is one, else by the tolerance."""

    interface: Interface
    tolerance: Tolerance | None
    """None: `accuracy_gate` judges the values, over a whole data set."""
    accept: Callable[[Any, Any], Any] | None = None
    classes: ClassTable | None = None

    def __call__(self, expected: Arrays, actual: Arrays) -> Difference:
        """Returns how the answer `actual` differs from PyTorch's, `expected`.

        Only their forms are compared if `accuracy_gate` judges the values, or if the tolerance allows for near ties and
        the tokens differ.
        """
        streams = self.interface.has_many_responses
        json_outputs = [field.name for field in self.interface.outputs if field.kind == Kind.JSON_ROWS]
        json_names = json_keys(expected, json_outputs, streams)
        if self.tolerance is None and self.accept is None:
            return _compare_forms(expected, actual, streams, json_names)
        if has_other_tokens(expected, actual, self.tolerance):
            return Difference(0, _compare_forms(expected, actual, streams, json_names).problem, has_other_tokens=True)
        if streams and (count := len(responses_in(actual))) != (wanted := len(responses_in(expected))):
            return Difference(0, f"there are {count} responses, but PyTorch gives {wanted}")
        if self.accept is None:
            return compare(expected, actual, self.tolerance, json_names)
        if not compare(expected, actual, Tolerance(0, 0)).problem:
            return Difference()
        difference = compare(expected, actual, None, json_names)
        if difference.problem:
            return difference
        sides = [as_results(side, self.interface, self.classes) for side in (expected, actual)]
        with user_code("in accept()"):
            accepted = all(map(self.accept, *sides))
        return difference if accepted else Difference(difference.largest, "accept() returned false")


def _compare_forms(expected: Arrays, actual: Arrays, streams: bool, json_names: Collection[str]) -> Difference:
    """Compares only names, dtypes and ranks. Other tokens may make an output longer or shorter, and a stream too."""

    def is_comparable(name: str) -> bool:
        if name not in expected or name not in actual:
            return not streams
        want, got = expected[name], actual[name]
        return want.shape == got.shape or (want.dtype, want.ndim) != (got.dtype, got.ndim)

    want, got = ({name: side[name] for name in filter(is_comparable, side)} for side in (expected, actual))
    return compare(want, got, None, json_names)


def as_results(answer: Arrays, interface: Interface, classes: ClassTable | None) -> list[Any]:
    """Rebuilds each response of an answer as the user's code returned it."""
    from ..runtime.values.leaves import from_array, rebuild  # It imports torch, which `verify` rarely needs.

    def as_result(arrays: Arrays) -> Any:
        leaves = {f.name: from_array(arrays[f.name], f) for f in interface.outputs if f.name in arrays}
        return rebuild(interface.results, leaves, classes or ClassTable())

    return list(map(as_result, responses_in(answer, interface.has_many_responses)))
