"""Reads the samples once, runs each, and keeps a bounded set of them that includes the extremes."""

import functools
import itertools
import random
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ...errors import BadInputError, user_code
from ...runtime.graphs.stand_in import ForwardStandIn
from ...runtime.pipeline import Pipeline
from ...runtime.specs import Field, Interface, Kind, Node
from ...runtime.values.discovery import FoundModule
from ...runtime.values.dtypes import DTYPES, dtype_name
from ...runtime.values.frames import is_frame
from ...runtime.values.leaves import ABSENT, Column, UnsupportedValueError, join, kind_of, leaf_names, split, to_array
from ...runtime.values.wire import Arrays, numpy_dtype
from ..extremes import Extremes
from ..observing import observe
from .columns import with_columns, with_these_columns
from .signature import Signature

MAX_SAMPLES = 10_000
_ORDINARY_SAMPLES = 6


@dataclass(frozen=True)
class Sample:
    """A sample as a request, with its place among the samples."""

    number: int
    request: Arrays


@dataclass(frozen=True)
class Samples:
    """The samples that were kept, and what all of them showed."""

    kept: tuple[Sample, ...]
    count: int
    interface: Interface
    """Only its inputs are known yet."""
    notes: tuple[str, ...] = ()


class _ShapeWatcher(ForwardStandIn):
    """Notes the sizes of a module's arguments.

    A sample can be ordinary itself, and still give a module its longest input.
    """

    def __init__(self, found: FoundModule, measures: set[tuple[Hashable, float]]) -> None:
        super().__init__(found.module)
        self._path = found.path
        self._measures = measures

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._measures.add((self._path, 0))
        for name, value in (*enumerate(args), *kwargs.items()):
            if isinstance(value, torch.Tensor) and not value.is_nested:
                self._measures.update(((self._path, name, axis), size) for axis, size in enumerate(value.shape))
        return self.original(*args, **kwargs)


def each_sample(samples: Any) -> Iterator[Any]:
    """Iterates over what `sample_inputs()` returned, and refuses a single call in place of a list of them."""
    is_one_call = isinstance(samples, Mapping | str | bytes | torch.Tensor | np.ndarray) or is_frame(samples)
    if is_one_call or not (isinstance(samples, Iterable) or hasattr(samples, "__getitem__")):
        raise BadInputError(
            f"The samples must be several calls, not a {type(samples).__name__}. For one call, give [call]."
        )
    is_loader = isinstance(samples, torch.utils.data.DataLoader)
    with user_code("while the samples were read"):
        for sample in samples:
            # A DataLoader turns tuples into lists.
            is_columns = is_loader and isinstance(sample, list) and not all(isinstance(r, str | bytes) for r in sample)
            yield tuple(sample) if is_columns else sample


def as_call(sample: Any) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """Returns a sample's positional and keyword arguments."""
    if isinstance(sample, Mapping):
        return (), sample
    return (sample if isinstance(sample, tuple) else (sample,)), {}


def bind_sample(pipeline: Pipeline, sample: Any, number: int) -> dict[str, Any]:
    """Names a sample's arguments by the parameters of the first step."""
    try:
        return pipeline.binder.bind(*as_call(sample))
    except TypeError as error:
        step = "preprocess" if "preprocess" in pipeline.steps else "run"
        names = ", ".join(pipeline.signature_of(step).parameters)
        raise BadInputError(
            f"Sample {number} does not fit the parameters of {step if step in pipeline.steps else 'the model'}"
            f"({names}): {error}. A sample is a dict (by keyword), a tuple (by position) or one value."
        ) from None


def read_samples(pipeline: Pipeline, samples: Iterable[Any], max_depth: int) -> Samples:
    """Runs each sample, and works out the entry's inputs. Keeps a few ordinary samples and the extreme ones."""
    fields: dict[str, Field] = {}
    structures: dict[str, dict[Node, None]] = {}
    extremes: Extremes[Sample] = Extremes()
    ordinary: list[Sample] = []
    chance = random.Random(0)
    measures: set[tuple[Hashable, float]] = set()
    watchers = [_ShapeWatcher(f, measures) for f in pipeline.modules.values() if f.depth <= max_depth]
    count, notes = 0, list[str]()
    numbered = enumerate(itertools.islice(samples, MAX_SAMPLES), 1)
    signature = Signature(pipeline)
    calls = (signature.conform(bind_sample(pipeline, given, number)) for number, given in numbered)
    for count, arguments in enumerate(with_columns(calls, notes), 1):
        request: Arrays = {}
        for name in dict.fromkeys([*structures, *arguments]):
            structure, leaves = _split(arguments, name, pipeline, count)
            structures.setdefault(name, {ABSENT: None} if count > 1 else {})[structure] = None
            request |= leaves
        sample = Sample(count, _note_fields(fields, request, count))
        measures.clear()
        observe(watchers, user_code(f"on sample {count}")(functools.partial(pipeline, arguments)))
        extremes.offer(sample, [*measures, *_measures_of(sample.request)])
        place = chance.randrange(count) if count > _ORDINARY_SAMPLES else count - 1
        if place < _ORDINARY_SAMPLES:
            ordinary[place : place + 1] = [sample]
    if not count:
        raise BadInputError("There are no samples. sample_inputs() must return at least one example call.")
    if not fields:
        raise BadInputError("The samples hold no input. Triton needs at least one tensor, number or text.")
    # The ordinary ones first: they stand for the usual request.
    kept = {sample.number: sample for sample in ordinary + sorted(extremes.items(), key=lambda s: s.number)}.values()
    if count == MAX_SAMPLES:
        notes.append(f"Only the first {MAX_SAMPLES} samples were read.")
    parameters = {name: list(seen) for name, seen in structures.items()}
    notes += _add_defaults(signature, fields, parameters, pipeline)
    typed = {name: _with_row_type(name, seen, signature, fields) for name, seen in parameters.items()}
    return Samples(
        tuple(Sample(sample.number, _in_dtypes(sample.request, fields)) for sample in kept),
        count,
        Interface(tuple(fields.values()), typed),
        tuple(notes),
    )


def _add_defaults(
    signature: Signature, fields: dict[str, Field], parameters: dict[str, list[Node]], pipeline: Pipeline
) -> list[str]:
    """Makes an optional input of each parameter that has a default. Returns notes on those that cannot be one."""
    notes, left_out = [], []
    for name, default in signature.defaults.items():
        structures = parameters.get(name, [])
        leaves = [leaf for structure in structures for leaf in leaf_names(structure)]
        if not leaves:
            example = signature.example(name)
            if example is None or not signature.is_users_step:
                if signature.is_users_step or (example is not None and not signature.is_from_a_library):
                    left_out.append(repr(name))
                continue
            structure, made_up = split(example, name, pipeline.classes)
            fields |= {leaf: describe_leaf(leaf, value)[1] for leaf, value in made_up.items()}
            structures, leaves = [*structures, structure], list(made_up)
        elif any(fields[leaf].kind in (Kind.TENSOR, Kind.ARRAY) for leaf in leaves):
            continue  # A tensor that every sample gives stays required: an ensemble needs that.
        elif default is None and not signature.is_users_step:
            continue  # Libraries default to None even where they need a value.
        fields |= {leaf: replace(fields[leaf], optional=True) for leaf in leaves}
        # Of the structures that have no leaves, the first stands for a request that leaves the parameter out.
        empty = [structure for structure in structures if not any(leaf_names(structure))]
        if ABSENT in empty or not empty:
            structures = list(dict.fromkeys([ABSENT, *structures]))
        elif repr(value := join(empty[0], {}, pipeline.classes)) != repr(default):
            notes.append(f"A request without {name!r} gets {value!r}, as a sample does, and not the default.")
        parameters[name] = structures
    if left_out:
        notes.append(f"Clients cannot set {', '.join(left_out)}. To make a parameter an input, give it in a sample.")
    return notes


def _with_row_type(
    name: str, structures: list[Node], signature: Signature, fields: Mapping[str, Field]
) -> tuple[Node, ...]:
    """Adds the declared type to a column of JSON, so that the server can refuse rows of another."""
    row_type = signature.row_type(name)
    if row_type is None or name not in fields or fields[name].kind != Kind.JSON_ROWS:
        return tuple(structures)
    return tuple((*structure, row_type) if structure == ("leaf", name) else structure for structure in structures)


def as_requests(pipeline: Pipeline, samples: Iterable[Any], interface: Interface) -> Iterator[Arrays]:
    """Turns further samples into requests, for an interface that is already known."""
    fields = {field.name: field for field in interface.inputs}
    signature = Signature(pipeline)
    calls = (signature.conform(bind_sample(pipeline, given, number)) for number, given in enumerate(samples, 1))
    columns = {field.name for field in interface.inputs if field.kind in (Kind.NUMBER_ROWS, Kind.JSON_ROWS)}
    for number, call in enumerate(calls, 1):
        arguments = with_these_columns(call, columns)
        leaves = {key: leaf for name in arguments for key, leaf in _split(arguments, name, pipeline, number)[1].items()}
        if unknown := leaves.keys() - fields.keys():
            raise BadInputError(f"Sample {number} has {min(unknown)!r}, which none of sample_inputs() has.")
        yield _in_dtypes(_note_fields(dict(fields), leaves, number), fields)


def _split(arguments: Mapping[str, Any], name: str, pipeline: Pipeline, number: int) -> tuple[Node, dict[str, Any]]:
    try:
        return split(arguments[name], name, pipeline.classes) if name in arguments else (ABSENT, {})
    except UnsupportedValueError as error:
        raise BadInputError(f"Sample {number} cannot be sent to Triton: {error}.") from None


def _note_fields(fields: dict[str, Field], leaves: Mapping[str, Any], number: int) -> Arrays:
    """Widens `fields` so that they take a sample's values. Returns the sample as a request."""
    for name in fields.keys() - leaves.keys():
        fields[name] = replace(fields[name], optional=True)
    request = {}
    for name, leaf in leaves.items():
        try:
            request[name], field = describe_leaf(name, leaf)
            known = fields.get(name, replace(field, optional=number > 1))
            if len(known.shape) != len(field.shape):
                raise UnsupportedValueError(f"{name!r} has {len(field.shape)} axes here, but {len(known.shape)} before")
            fields[name] = widen(known, field)
        except UnsupportedValueError as error:
            raise BadInputError(f"Sample {number} does not fit: {error}. Make the samples agree.") from None
    return request


def describe_leaf(name: str, leaf: Any, is_result: bool = False) -> tuple[Any, Field]:
    """Returns one value of a sample or a result as an array, and the field that describes it."""
    kind = kind_of(leaf, is_result)
    assert kind is not None
    if not is_result and isinstance(leaf, torch.Tensor) and leaf.dtype == torch.bfloat16:
        raise UnsupportedValueError(f"{name!r} is bfloat16; give it as float32, and convert it in preprocess()")
    array = to_array(leaf, kind, name)
    if dtype_name(array.dtype) not in DTYPES:
        raise UnsupportedValueError(f"{name!r} is {array.dtype}, which Triton cannot carry")
    device = str(leaf.device) if isinstance(leaf, torch.Tensor) else "cpu"
    shape = (-1,) if isinstance(leaf, Column) and not is_result else array.shape
    return array, Field(name, dtype_name(array.dtype), shape, kind=kind, device=device)


def widen(known: Field, new: Field) -> Field:
    """Returns a field that takes the values of both."""
    is_plain_numbers = known.kind == new.kind and known.kind in (Kind.NUMBER, Kind.NUMBER_ROWS)
    if is_plain_numbers and {known.dtype, new.dtype} == {"int64", "float64"}:
        known, new = replace(known, dtype="float64"), replace(new, dtype="float64")
    kind = Kind.JSON_ROWS if {known.kind, new.kind} == {Kind.JSON_ROWS, Kind.TEXT_ROWS} else known.kind
    if known.dtype != new.dtype or (known.kind != new.kind and kind != Kind.JSON_ROWS):
        raise UnsupportedValueError(
            f"{new.name!r} is {new.kind} of {new.dtype} here, but {known.kind} of {known.dtype} before"
        )
    if len(known.shape) != len(new.shape):
        return replace(known, shape=(-1,) * max(len(known.shape), len(new.shape)))
    shape = tuple(old if old == size else -1 for old, size in zip(known.shape, new.shape, strict=True))
    return replace(known, kind=kind, shape=shape)


def _in_dtypes(request: Arrays, fields: Mapping[str, Field]) -> Arrays:
    return {name: array.astype(numpy_dtype(fields[name]), copy=False) for name, array in request.items()}


def _measures_of(request: Arrays) -> Iterator[tuple[Hashable, float]]:
    """Yields the sizes and numbers by which a request can be extreme."""
    yield tuple(request), 0
    for name, array in request.items():
        yield from (((name, axis), size) for axis, size in enumerate(array.shape))
        if array.dtype == object:
            yield from (((name, "bytes"), len(row)) for row in array.flat)
        elif not array.ndim:
            yield (name, "value"), float(array)
