"""Reads the samples of a model with `start_sequence`, each of which is a list of calls."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...errors import BadInputError
from ...runtime.pipeline import Pipeline
from ...runtime.specs import Interface
from ...runtime.values.wire import Arrays
from .samples import MAX_SAMPLES, as_requests, read_samples


class _NotRun(Pipeline):
    """A pipeline that only names arguments. A call of a sequence cannot be run on its own."""

    def __call__(self, arguments: Mapping[str, Any]) -> None:
        return None


def each_sequence(samples: Iterable[Any]) -> Iterator[list[Any]]:
    """Yields each sample, having checked that it is a list of calls."""
    for number, sample in enumerate(samples, 1):
        if not (isinstance(sample, list) and sample):
            raise BadInputError(
                f"With start_sequence, each sample is a list of one call or more, and sample {number} is not. "
                "For one sequence, give [[first_call, second_call]]."
            )
        yield sample


def read_sequences(pipeline: Pipeline, samples: Iterable[Any]) -> tuple[list[list[Arrays]], Interface, list[str]]:
    """Returns the requests of each sample, the interface as far as its inputs go, and notes for the report."""
    sequences, count = [], 0
    for calls in each_sequence(samples):
        sequences.append(calls[: MAX_SAMPLES - count])
        if (count := count + len(sequences[-1])) == MAX_SAMPLES:
            break
    not_run = _NotRun(pipeline.model, pipeline.steps, pipeline.classes)
    read = read_samples(not_run, itertools.chain.from_iterable(sequences), max_depth=-1)
    interface = replace(read.interface, has_sequences=True)
    return [list(as_requests(pipeline, calls, interface)) for calls in sequences], interface, list(read.notes)
