"""Scores a model's answers to a data set, in the user's own terms."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import BadInputError, user_code
from ..records.accuracy import Accuracy
from ..records.stored_calls import EntryCall
from ..runtime.accuracy_gate import AccuracyGate
from ..runtime.specs import Interface
from ..runtime.values.class_names import ClassTable
from ..runtime.values.wire import Arrays
from .comparison import as_results


@dataclass(frozen=True)
class Evaluation:
    """The user's gate, with PyTorch's answers to its samples."""

    gate: AccuracyGate
    calls: Sequence[EntryCall]
    interface: Interface
    classes: ClassTable | None = None

    @functools.cached_property
    def of_pytorch(self) -> Accuracy:
        return self.score([call.answer for call in self.calls])

    def score(self, answers: Sequence[Arrays]) -> Accuracy:
        """Runs the gate's metric on answers, which are in the order of `calls`."""
        gate, name = self.gate, getattr(self.gate.metric, "__name__", "<unnamed>")
        expected, actual = [self._result(call.answer) for call in self.calls], list(map(self._result, answers))
        with user_code("in the metric of accuracy_gate"):
            value = gate.metric(expected, actual)
        try:
            score = float(value)
        except (TypeError, ValueError, RuntimeError):
            score = math.nan
        if not math.isfinite(score):
            raise BadInputError(f"The metric of accuracy_gate must return one finite number, not {value!r:.100}.")
        bound = gate.at_most if gate.at_least is None else gate.at_least
        assert bound is not None
        return Accuracy("the metric" if "<" in name else name, score, float(bound), gate.at_most is None, len(actual))

    def _result(self, answer: Arrays) -> Any:
        results = as_results(answer, self.interface, self.classes)
        return results if self.interface.has_many_responses else results[0]
