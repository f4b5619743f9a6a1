"""Runs the whole model with some modules in their graphs, and judges what comes out."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from ..backends.precisions import tolerance_for
from ..errors import AttemptFailedError
from ..host.machine import release_memory
from ..records.accuracy import Accuracy
from ..records.capture import Recording
from ..records.options import TuneOptions
from ..records.tolerance import Tolerance
from ..records.tuning import TunedModule
from ..runtime.graphs.index_guard import guarding_probes
from ..runtime.graphs.proxy import Proxy
from ..runtime.graphs.stand_in import installed
from ..runtime.state.frozen import CHANGED_STATE
from ..runtime.values.dtypes import own_precision
from .context import TuningContext
from .replay import open_routes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Problem:
    """A whole answer that is not PyTorch's."""

    text: str
    is_beyond: bool = False
    """Only a request larger or smaller than the samples has it."""


@dataclass(frozen=True)
class Verdict:
    """How whole answers fare with one candidate."""

    problem: str | None = None
    score: float | None = None


class Subject(Protocol):
    """The model as a whole."""

    @property
    def own_score(self) -> float | None:
        """PyTorch's, by the user's gate. None without one."""

    def accuracy(self) -> Accuracy | None:
        """With the graphs in place. None without a gate."""

    def parts_of(self, recordings: Sequence[Recording], context: TuningContext) -> list[Recording]:
        """The modules to try in place of these."""

    def first_problem(self, tolerance: Tolerance | None, take_fallbacks: Callable[[], list[str]]) -> Problem | None:
        """Runs it with the graphs in place. `take_fallbacks` says why calls ran in PyTorch since it was last asked."""


class WholeAnswers:
    """`tried` holds, by path, each module that it will be asked about."""

    def __init__(
        self,
        subject: Subject,
        options: TuneOptions,
        own_precisions: Sequence[str],
        tried: Mapping[str, tuple[Recording, TuningContext]],
    ) -> None:
        self._subject = subject
        self._options = options
        self._own_precisions = own_precisions
        self._tried = tried
        self._verdicts: dict[tuple[tuple[str, str], ...], Verdict] = {}
        self.changed_state: set[str] = set()
        """The modules that ran in PyTorch for that reason. The other reasons show in the graphs' contracts."""

    def first_problem(self, chosen: Sequence[TunedModule]) -> Problem | None:
        if problem := self._first_wrong_answer(chosen):
            return problem
        return Problem(text) if (text := self._gates_verdict(chosen).problem) else None

    def try_out(self, tuned: TunedModule) -> Verdict:
        """With only this module tuned. Sizes beyond the samples are left to `first_problem`."""
        # Under a gate, this is the only place where single answers are held to a tolerance.
        if not self._loses_precision([tuned]) and self._subject.own_score is None:
            return Verdict()
        problem, verdict = self._first_wrong_answer([tuned]), self._gates_verdict([tuned])
        return replace(verdict, problem=problem.text) if problem and not problem.is_beyond else verdict

    def tolerance(self, chosen: Sequence[TunedModule]) -> Tolerance:
        precisions = [*self._own_precisions, *(tuned.precision for tuned in chosen)]
        return tolerance_for(precisions, self._options.rtol, self._options.atol)

    def is_gated(self, chosen: Sequence[TunedModule]) -> bool:
        has_no_tolerance = self._options.rtol is None and self._options.atol is None
        return self._subject.own_score is not None and has_no_tolerance and self._loses_precision(chosen)

    def _loses_precision(self, chosen: Sequence[TunedModule]) -> bool:
        return any(tuned.precision != own_precision(self._tried[tuned.path][0].module) for tuned in chosen)

    def _first_wrong_answer(self, chosen: Sequence[TunedModule]) -> Problem | None:
        logger.info("Checking whole answers")
        tolerance = None if self.is_gated(chosen) else self.tolerance(chosen)
        with self._in_graphs(chosen) as take_fallbacks:
            return self._subject.first_problem(tolerance, take_fallbacks)

    def _gates_verdict(self, chosen: Sequence[TunedModule]) -> Verdict:
        if self._subject.own_score is None or not self._loses_precision(chosen):
            return Verdict(score=self._subject.own_score)
        if (key := tuple((tuned.path, tuned.candidate) for tuned in chosen)) not in self._verdicts:
            logger.info("Measuring the accuracy")
            try:
                with self._in_graphs(chosen):
                    accuracy = self._subject.accuracy()
            except AttemptFailedError as error:
                return Verdict(str(error))
            assert accuracy is not None
            self._verdicts[key] = Verdict(None if accuracy.passed else accuracy.describe(), accuracy.score)
        return self._verdicts[key]

    @contextlib.contextmanager
    def _in_graphs(self, chosen: Sequence[TunedModule]) -> Iterator[Callable[[], list[str]]]:
        """Yields a function that says why calls ran in PyTorch since it was last asked."""
        release_memory()
        fallbacks: list[str] = []

        def take_fallbacks() -> list[str]:
            taken = fallbacks.copy()
            fallbacks.clear()
            return taken

        def proxy(tuned: TunedModule) -> Proxy:
            recording, context = self._tried[tuned.path]

            def on_fallback(reason: str) -> None:
                fallbacks.append(reason)
                if reason == CHANGED_STATE:
                    self.changed_state.add(tuned.path)

            return Proxy(recording.module, open_routes(tuned, context.target), context.classes, on_fallback)

        with installed(list(map(proxy, chosen))), guarding_probes():
            yield take_fallbacks
