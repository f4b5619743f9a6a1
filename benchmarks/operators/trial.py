"""Exports the cases of one subject together, and compares the graph with PyTorch on many inputs."""

import itertools
import math
import random
import re
import warnings
from dataclasses import dataclass, field

import torch
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors
from torch.utils import _pytree as pytree

from aitune_triton.backends.precisions import tolerance_for
from aitune_triton.errors import AttemptFailedError, summarize
from aitune_triton.runtime.graphs.guard import UnprovenError
from aitune_triton.runtime.values.tree import NotFlattenableError

from . import values
from .open_results import is_left_open
from .path import Exported

TOLERANCE = tolerance_for([])
_RUNTIME_ERRORS = (
    RuntimeError,  # OpenVINO's.
    *(kind for kind in vars(runtime_errors).values() if isinstance(kind, type) and issubclass(kind, Exception)),
)
_SIZES_TRIED, _MAX_ELEMENTS = 16, 400_000
_ROUNDING_FACTOR = 8


@dataclass
class Result:
    """What became of one subject."""

    title: str
    agreed: int = 0
    declined: int = 0
    left_open: int = 0
    wrong: list[str] = field(default_factory=list)
    not_exported: list[str] = field(default_factory=list)
    operators: list[str] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)


def try_subject(subject, seed=0):
    random.seed(f"{seed} {subject.title}")
    torch.manual_seed(random.getrandbits(32))
    trial = _Trial(subject)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        cases = [case for case in subject.cases() if _is_usable(case)]
        exported = trial.on_values(cases) if cases else []
        for case in list(filter(_sizes_of, exported))[: subject.sized_cases]:
            trial.on_sizes(case)
    return trial.result


def _eager(function, tensors):
    """None where PyTorch raises."""
    try:
        leaves = pytree.tree_leaves(function(*(tensor.clone() for tensor in tensors)))
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError, ZeroDivisionError, OverflowError):
        return None
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _is_usable(case):
    state, results = torch.get_rng_state(), _eager(case.function, case.tensors)
    return bool(results) and all(t.isfinite().all() for t in case.tensors) and torch.equal(state, torch.get_rng_state())


def _sizes_of(case):
    return sorted({size for tensor in case.tensors for size in tensor.shape if size > 1})


def _as_tensors(result):
    """Copies, as a graph that returns its input is not exported. Complex numbers and bfloat16 cannot leave one."""
    leaves = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    leaves = [torch.view_as_real(leaf.resolve_conj()) if leaf.is_complex() else leaf for leaf in leaves]
    return [leaf.float() if leaf.dtype == torch.bfloat16 else leaf.clone() for leaf in leaves]


class _Trial:
    """The work on one subject."""

    def __init__(self, subject):
        self._subject = subject
        self.result = Result(subject.title)

    def on_values(self, cases):
        """Each float input is divided by another inside the graph, so that NaN and inf can arise there."""
        inputs = [[*case.tensors, *(torch.ones_like(t) for t in _floats(case.tensors))] for case in cases]
        inputs = [given or [torch.ones(1)] for given in inputs]
        ends = list(itertools.accumulate(map(len, inputs)))

        def together(*given):
            parts = [given[end - len(own) : end] for own, end in zip(inputs, ends, strict=True)]
            return [_with_divisors(case)(*part) for case, part in zip(cases, parts, strict=True)]

        graph = self._export(together, list(itertools.chain(*inputs)), (), is_final=len(cases) == 1)
        if graph is None:
            if len(cases) == 1:
                return []
            # An operator that has no translation fails in every case, and each try is slow.
            first = self.on_values(cases[:1])
            is_hopeless = not first and re.search("No ONNX function|OpenVINO", self.result.not_exported[-1])
            return first + ([] if is_hopeless else [kept for case in cases[1:] for kept in self.on_values([case])])
        for place, case in enumerate(cases):

            def served(*given, place=place):
                return graph(*itertools.chain(*inputs[:place], given, *inputs[place + 1 :]))[place]

            for kind, given in _value_trials(case, inputs[place]):
                self._compare(case, kind, _with_divisors(case), served, given)
        return cases

    def on_sizes(self, case):
        def function(*given):
            return _as_tensors(case.function(*given))

        axes = [(place, axis) for place, t in enumerate(case.tensors) for axis, size in enumerate(t.shape) if size > 1]
        graph = self._export(function, case.tensors, axes, is_final=True)
        for attempt in range(_SIZES_TRIED if graph else 0):
            new = values.other_sizes(_sizes_of(case), is_long=attempt % 4 == 3)
            shapes = [[new.get(size, size) for size in tensor.shape] for tensor in case.tensors]
            if max(map(math.prod, shapes)) <= _MAX_ELEMENTS and graph.guard.takes([*shapes, ()]):
                given = list(map(values.resized, case.tensors, shapes))
                self._compare(case, f"sizes {shapes}", function, graph, given)

    def _export(self, function, example, axes, is_final):
        try:
            graph = Exported(function, *example, open_axes=axes)
            graph(*example)
        except (AttemptFailedError, NotFlattenableError, UnprovenError, *_RUNTIME_ERRORS) as error:
            self.result.not_exported += [summarize(error)[:200]] * is_final
            return None
        self.result.operators = sorted({*self.result.operators, *graph.operators})
        self.result.checks = sorted({*self.result.checks, *(m.rpartition("' ")[2] for m in graph.checks.messages)})
        return graph

    def _compare(self, case, kind, function, served, given):
        expected = _eager(function, given)
        try:
            actual = served(*given)
        except UnprovenError:
            self.result.declined += 1
            return
        except _RUNTIME_ERRORS as error:
            problem = None if expected is None else f"the graph fails: {str(error)[-150:]}"
        else:
            problem = "PyTorch raises" if expected is None else self._difference(function, given, expected, actual)
            if problem and is_left_open(self._subject.name, given, expected, actual):
                self.result.left_open += 1
                return
        if problem:
            self.result.wrong.append(f"{case.text} on {kind}: {problem}")
        else:
            self.result.agreed += 1

    def _difference(self, function, given, expected, actual):
        for place, (want, got) in enumerate(zip(expected, actual, strict=True)):
            if (want.dtype, want.shape) != (got.dtype, got.shape):
                return f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
            is_off = _is_off(want, got, TOLERANCE.atol)
            if is_off.any() and want.is_floating_point() and not self._subject.is_pointwise:
                is_off &= _is_off(want, got, TOLERANCE.atol + _ROUNDING_FACTOR * _own_rounding(function, given, place))
            if is_off.any():
                at = tuple(is_off.nonzero()[0].tolist())
                cause = [t[at].item() for t in given if t.shape == want.shape and self._subject.is_pointwise]
                return f"output {place} is {got[at].item()} for {want[at].item()} {cause or ''}"
        return None


def _is_off(want, got, atol):
    if not want.is_floating_point():
        return want != got
    if atol == math.inf:
        return torch.zeros_like(want, dtype=torch.bool)
    return ~torch.isclose(got.double(), want.double(), TOLERANCE.rtol, atol, equal_nan=True)


def _own_rounding(function, given, place):
    """How far PyTorch's answer moves in float64, or when the last bit of its inputs changes.

    A sum whose terms cancel has no one right value. It is inf where PyTorch's float32 overflows and float64 does not.
    """
    base, moves = _eager(function, given)[place].double(), [0.0]
    nudged = [
        [t * (1 + torch.randn_like(t).sign() * 2**-23) if t.is_floating_point() else t for t in given] for _ in range(4)
    ]
    for other in ([t.double() if t.is_floating_point() else t for t in given], *nudged):
        if (results := _eager(function, other)) and results[place].shape == base.shape:
            move = (results[place] - base).abs().nan_to_num(math.inf, math.inf)
            moves.append(move.masked_fill(~_is_off(base, results[place], 0) & ~base.isfinite(), 0).max().item())
    return max(moves)


def _floats(tensors):
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def _with_divisors(case):
    def function(*given):
        tensors, divisors = given[: len(case.tensors)], iter(given[len(case.tensors) :])
        results = _as_tensors(case.function(*(t / next(divisors) if t.is_floating_point() else t for t in tensors)))
        return [*results, given[0].clone()]  # A graph must read an input.

    return function


def _value_trials(case, original):
    """Tensors of another dtype than the first are often indices: they change in turns of their own."""
    yield "its sample", original
    tensors, divisors = case.tensors, original[len(case.tensors) :]
    places = range(len(tensors))
    choices = {(0,), tuple(places), *(tuple(p for p in places if tensors[p].dtype == t.dtype) for t in tensors)}
    for kind, chosen in itertools.product(values.KINDS, sorted(choices) if tensors else ()):
        given = [values.varied(t, kind) if place in chosen else t for place, t in enumerate(tensors)]
        yield f"{kind} {list(chosen)}", [*given, *divisors]
    floats = [place for place in places if tensors[place].is_floating_point()]
    for with_nan, chosen, _ in itertools.product((False, True), (floats[:1], floats) if floats else (), range(2)):
        pairs = {place: values.poisoned(tensors[place], with_nan) for place in chosen}
        given = [pairs[place][0] if place in pairs else tensor for place, tensor in enumerate(tensors)]
        below = [pairs[place][1] if place in pairs else torch.ones_like(tensors[place]) for place in floats]
        yield "NaN" if with_nan else "inf", [*given, *below]
