"""Tunes modules that recorded their calls in the user's own process."""

import copy
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ..capture.loading.samples import MAX_SAMPLES, bind_sample
from ..capture.recording.recorder import Recorder
from ..checks.comparison import compare_answers
from ..errors import is_our_fault, summarize, user_code
from ..records.capture import Recording
from ..records.stored_calls import SEED
from ..records.tolerance import Tolerance
from ..runtime.graphs.stand_in import installed
from ..runtime.pipeline import Pipeline, seed_everything
from ..runtime.specs import Kind
from ..runtime.values.leaves import UnsupportedValueError, kind_of, split, to_array
from ..runtime.values.wire import Arrays
from ..tuning.context import TuningContext
from ..tuning.replay import Replayer
from ..tuning.whole_answers import Problem

logger = logging.getLogger(__name__)

_CHECKED_SAMPLES = 8


class LiveSubject:
    """The subject of a search: an object with no entry model, and perhaps a dataset to check whole answers on."""

    own_score = None
    equal_share = 1.0

    def __init__(self) -> None:
        self._calls: list[tuple[Pipeline, dict[str, Any], Arrays]] = []

    def run_dataset(self, pipeline: Pipeline, samples: Iterable[Any]) -> None:
        """Runs the samples, which records the modules' calls. Keeps PyTorch's answers to the first few."""
        for number, sample in enumerate(itertools.islice(samples, MAX_SAMPLES), 1):
            arguments = bind_sample(pipeline, sample, number)
            with user_code(f"on sample {number}"):
                answer = _answer(pipeline, arguments)
            self._calls += [(pipeline, arguments, answer)] if number <= _CHECKED_SAMPLES else []

    def parts_of(self, recordings: Sequence[Recording], context: TuningContext) -> list[Recording]:
        return [child for parent in recordings for child in _record_children(parent, context)]

    def accuracy(self) -> None:
        return None

    def first_problem(self, tolerance: Tolerance | None, take_fallbacks: Callable[[], list[str]]) -> Problem | None:
        equal = 0
        for number, (pipeline, arguments, expected) in enumerate(self._calls, 1):
            json_names = [name for name in expected if name.startswith(f"{Kind.JSON_ROWS} ")]
            try:
                difference = compare_answers(expected, _answer(pipeline, arguments), tolerance, json_names)
                problem, equal = difference.problem, equal + (not difference.has_other_tokens)
            except Exception as error:  # It ran without the graphs, so it is not the user's.
                if is_our_fault(error):
                    raise
                problem = summarize(error)
            if problem:
                return Problem(f"on sample {number}, {problem}")
        self.equal_share = equal / len(self._calls) if self._calls else 1
        return None


def _answer(pipeline: Pipeline, arguments: dict[str, Any]) -> Arrays:
    seed_everything(SEED)
    result = pipeline(copy.deepcopy(arguments))
    try:
        leaves = split(result, "", pipeline.classes, is_result=True)[1]
    except UnsupportedValueError as error:
        logger.warning("Whole answers are not compared: %s", error)
        return {}
    kinds = {name: kind_of(leaf, is_result=True) for name, leaf in leaves.items()}
    return {f"{kinds[name]} {name}": to_array(leaf, kinds[name], name) for name, leaf in leaves.items()}


def _record_children(parent: Recording, context: TuningContext) -> Iterator[Recording]:
    """Records a module's children, by making the parent's recorded calls again."""

    def callable_children(module: torch.nn.Module, path: str) -> Iterator[tuple[str, torch.nn.Module]]:
        for name, child in module.named_children():
            is_container = isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict)
            child_path = f"{path}.{name}" if path else name
            yield from callable_children(child, child_path) if is_container else [(child_path, child)]

    children = callable_children(parent.module, parent.path)
    recorders = [Recorder(child, path, context.classes, context.scratch, seeded=False) for path, child in children]
    replayer = Replayer(parent.module, context.classes, sees_arguments=True)
    with installed(recorders):
        for group in parent.groups:
            for call in group.calls:
                replayer.in_pytorch(replayer.arguments(group, call))
                for recorder in recorders:
                    recorder.end_request()
    return (recording for recorder in recorders if (recording := recorder.recording()).groups)
