"""Runs the whole model with some modules in their graphs, and judges what comes out."""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from ..backends.precisions import FULL_PRECISION, tolerance_for
from ..errors import AttemptFailedError
from ..host.machine import release_memory
from ..records.accuracy import Accuracy
from ..records.capture import Recording
from ..records.inspection import display_path
from ..records.options import TuneOptions
from ..records.tolerance import Tolerance
from ..records.tuning import TunedModule
from ..runtime.graphs.index_guard import guarding_probes
from ..runtime.graphs.lent_weights import lending
from ..runtime.graphs.proxy import Proxy
from ..runtime.graphs.stand_in import installed
from ..runtime.state.frozen import CHANGED_STATE
from ..runtime.values.dtypes import own_precision
from .context import TuningContext
from .replay import open_routes
from .step_check import CheckedProxy

logger = logging.getLogger(__name__)

_SERVED_MARGIN = 3
"""Batching flips further near ties, so a server need give only a third as many of PyTorch's answers as one process."""


@dataclass(frozen=True)
class Problem:
    """A whole answer that is not PyTorch's, or that its graphs had no part in."""

    text: str
    is_beyond: bool = False
    """Only a request larger or smaller than the samples has it."""
    module: str | None = None
    """The path of the one that causes it, where that is known."""


@dataclass(frozen=True)
class Verdict:
    """How whole answers fare with one candidate."""

    problem: str | None = None
    score: float | None = None


class Subject(Protocol):
    """The model as a whole, which a search asks for its answers, its accuracy and the parts of its modules."""

    equal_share: float
    """Of the answers in the last `first_problem` that found none, those with PyTorch's own integers and text."""

    @property
    def own_score(self) -> float | None:
        """The score of PyTorch itself by the user's gate, or None without one."""

    def accuracy(self) -> Accuracy | None:
        """Returns the gate's score with the graphs in place, or None without a gate."""

    def parts_of(self, recordings: Sequence[Recording], context: TuningContext) -> list[Recording]:
        """Returns the modules to try in place of these."""

    def first_problem(self, tolerance: Tolerance | None, take_fallbacks: Callable[[], list[str]]) -> Problem | None:
        """Runs it with the graphs in place. `take_fallbacks` says why calls ran in PyTorch since it was last asked."""


class _CallLog:
    """Notes the calls of tuned modules, and why PyTorch answered some."""

    def __init__(self) -> None:
        self._calls: collections.Counter[str] = collections.Counter()
        self._untaken: list[str] = []
        self.fallbacks: dict[str, list[str]] = collections.defaultdict(list)
        """The reasons, by the module's path."""

    def on_call(self, path: str) -> None:
        self._calls[path] += 1

    def on_fallback(self, path: str, reason: str) -> None:
        self.fallbacks[path].append(reason)
        self._untaken.append(reason)

    def take_fallbacks(self) -> list[str]:
        """Says why calls ran in PyTorch since it was last asked."""
        taken, self._untaken = self._untaken, []
        return taken

    def unused_graphs(self) -> Problem | None:
        """Finds a module of which no call reached a graph. Its answers are right, but prove nothing."""
        for path, reasons in self.fallbacks.items():
            if len(reasons) == self._calls[path]:
                return Problem(f"every call of {display_path(path)} ran in PyTorch, as {reasons[0]}", module=path)
        return None


class WholeAnswers:
    """Judges the whole model's answers with chosen graphs in place, by the tolerance and by the user's gate.

    `tried` holds, by path, each module that it will be asked about.
    """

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
        self.equal_share = 1.0
        """Of the whole answers that were last found right, those with PyTorch's own tokens."""
        self.changed_state: set[str] = set()
        """The modules that ran in PyTorch for that reason. The other reasons show in the graphs' contracts."""

    def first_problem(self, chosen: Sequence[TunedModule]) -> Problem | None:
        if problem := self._first_wrong_answer(chosen):
            return problem
        return Problem(text) if (text := self._gates_verdict(chosen).problem) else None

    def try_out(self, tuned: TunedModule) -> Verdict:
        """Checks whole answers with only this module tuned. Sizes beyond the samples are left to `first_problem`."""
        # Under a gate, this is the only place where single answers are held to a tolerance.
        if not self._loses_precision([tuned]) and self._subject.own_score is None:
            return Verdict()
        problem, verdict = self._first_wrong_answer([tuned]), self._gates_verdict([tuned])
        return replace(verdict, problem=problem.text) if problem and not problem.is_beyond else verdict

    def tolerance(self, chosen: Sequence[TunedModule]) -> Tolerance:
        precisions = [*self._own_precisions, *(tuned.precision for tuned in chosen)]
        tolerance = tolerance_for(precisions, self._options.rtol, self._options.atol)
        if self._is_judged_by_steps(chosen):
            return replace(tolerance, min_equal_share=self.equal_share / _SERVED_MARGIN)
        return tolerance

    def is_gated(self, chosen: Sequence[TunedModule]) -> bool:
        return self._subject.own_score is not None and self._has_default_tolerance and _is_inexact(chosen)

    @property
    def _has_default_tolerance(self) -> bool:
        return self._options.rtol is None and self._options.atol is None

    def _is_judged_by_steps(self, chosen: Sequence[TunedModule]) -> bool:
        """Tells whether a loop runs on weights that came in 16 bits, and the user has not said how to judge it."""
        if not self._has_default_tolerance or self._loses_precision(chosen):
            return False
        looping = [tuned for tuned in chosen if tuned.runs_in_a_loop and _is_inexact([tuned])]
        return any(not self._tried[tuned.path][1].has_own_judge for tuned in looping)

    def _loses_precision(self, chosen: Sequence[TunedModule]) -> bool:
        return any(tuned.precision != own_precision(self._tried[tuned.path][0].module) for tuned in chosen)

    def _first_wrong_answer(self, chosen: Sequence[TunedModule]) -> Problem | None:
        logger.info("Checking whole answers")
        tolerance = None if self.is_gated(chosen) else self.tolerance(chosen)
        wrong_steps: list[str] = []
        with self._in_graphs(chosen, wrong_steps if self._is_judged_by_steps(chosen) else None) as log:
            problem = self._subject.first_problem(tolerance, log.take_fallbacks) or log.unused_graphs()
        self.changed_state.update(path for path, reasons in log.fallbacks.items() if CHANGED_STATE in reasons)
        if problem is None and wrong_steps:
            problem = Problem(f"in one step, {wrong_steps[0]}")
        passed = "They agree with PyTorch's" if tolerance else "They have the form of PyTorch's"
        logger.info("  %s", f"No: {problem.text}" if problem else passed)
        if problem is None:
            self.equal_share = self._subject.equal_share
        return problem

    def _gates_verdict(self, chosen: Sequence[TunedModule]) -> Verdict:
        if self._subject.own_score is None or not _is_inexact(chosen):
            return Verdict(score=self._subject.own_score)
        if (key := tuple((tuned.path, tuned.candidate) for tuned in chosen)) not in self._verdicts:
            logger.info("Measuring the accuracy")
            try:
                with self._in_graphs(chosen):
                    accuracy = self._subject.accuracy()
            except AttemptFailedError as error:
                return Verdict(str(error))
            assert accuracy is not None
            logger.info("  With these graphs, %s", accuracy.describe())
            self._verdicts[key] = Verdict(None if accuracy.passed else accuracy.describe(), accuracy.score)
        return self._verdicts[key]

    @contextlib.contextmanager
    def _in_graphs(self, chosen: Sequence[TunedModule], wrong_steps: list[str] | None = None) -> Iterator[_CallLog]:
        """Puts the graphs in place, and yields the log of their calls.

        With `wrong_steps`, each call of a graph is compared with PyTorch, and the differences are added to that list.
        """
        release_memory()
        log = _CallLog()

        def proxy(tuned: TunedModule) -> Proxy:
            recording, context = self._tried[tuned.path]
            on_fallback = functools.partial(log.on_fallback, tuned.path)
            on_call = functools.partial(log.on_call, tuned.path)
            with lending(recording.module):
                parts = recording.module, open_routes(tuned, context.target), context.classes, on_fallback, on_call
            if wrong_steps is None:
                return Proxy(*parts)
            return CheckedProxy(*parts, tolerance=tolerance_for([tuned.precision]), problems=wrong_steps)

        with contextlib.ExitStack() as stack:
            proxies = [stack.enter_context(contextlib.closing(proxy(tuned))) for tuned in chosen]
            with installed(proxies), guarding_probes():
                yield log


def _is_inexact(chosen: Sequence[TunedModule]) -> bool:
    """Tells whether any module runs below full precision, be it converted or as its weights came."""
    return any(tuned.precision != FULL_PRECISION for tuned in chosen)
