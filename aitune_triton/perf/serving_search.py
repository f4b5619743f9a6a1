"""Tries settings on a live server, each against the best so far, by what a client measures."""

import contextlib
import functools
import itertools
import logging
import math
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..checks.speed import MIN_ROUNDS, Ratio, in_rounds
from ..errors import CheckFailedError
from ..records.options import BuildOptions, Layout, Strategy
from ..records.report import Trial, describe_ratio
from ..records.settings import ServingSettings
from ..records.stored_calls import EntryCall
from ..records.survey import Survey
from ..server.entry import Entry
from ..server.lifetime import running_server
from .loading import EXPLICIT_LOADING, loading, unload
from .meter import SHORT_WINDOW_SECONDS, Meter, Reading, usual_requests
from .placement import Choices

logger = logging.getLogger(__name__)

_WORTHWHILE_GAIN = 1.04
_MAX_ROUNDS = 5
_CHECKED_CALLS = 3
_MAX_LOSSES_IN_A_ROW = 2


@dataclass(frozen=True)
class Found:
    """The best settings, and the trials that led to them."""

    settings: ServingSettings
    trials: tuple[Trial, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Comparison:
    """A challenger's speed over that of the best so far."""

    score: Ratio
    """Over all loads, by `--strategy`."""
    throughput: dict[str, float]
    """The challenger's own, by number of clients."""
    at_highest_load: Ratio


@dataclass(frozen=True)
class Stages:
    """What the search needs of the other stages."""

    write_models: Callable[[Path, str, ServingSettings], tuple[str, ...]]
    """Writes an entry of that name into a folder, and returns the names of its models, the entry first."""
    require_right: Callable[[Entry, Sequence[EntryCall]], None]


class ServingSearch:
    """Holds the best settings so far, loaded in one server that the challengers join and leave."""

    def __init__(self, stages: Stages, survey: Survey, options: BuildOptions, folder: Path) -> None:
        self._stages = stages
        self._survey = survey
        self._options = options
        self._folder = folder
        self._loads = options.tuning.concurrency
        self._names = (f"trial{number}" for number in itertools.count(1))
        self._trials: list[Trial] = []
        self._trial_seconds = 0.0

    def run(self, choices: Choices) -> Found:
        """Tries one change after the other, until `--search-time` is over."""
        with self._serving(choices, self._options.search_time):
            return self._search(self._best, choices)

    def compare(self, choices: Choices, rival: ServingSettings) -> Found:
        """Keeps the usual settings, unless these are clearly faster."""
        with self._serving(choices, math.inf):
            self._challenge(rival, may_win=True)
            return Found(self._best, tuple(self._trials))

    @contextlib.contextmanager
    def _serving(self, choices: Choices, seconds: float) -> Iterator[None]:
        """Starts a server with the usual settings as the best so far."""
        self._folder.mkdir()
        self._deadline = time.monotonic() + seconds
        program, table = self._options.programs.tritonserver, choices.target.every_backend
        with running_server(self._folder, program, [EXPLICIT_LOADING], table=table) as server:
            self._url, self._best = server.url, choices.first()
            self._meter = self._load(self._best)
            self._trials.append(Trial(self._best.describe(), "the starting point", {}, None))
            yield
        shutil.rmtree(self._folder)

    def _search(self, first: ServingSettings, choices: Choices) -> Found:
        losses = 0
        for move in choices.moves(self._meter.latency):
            settings = move(self._best)
            if settings is None or settings == self._best:
                continue
            if losses == _MAX_LOSSES_IN_A_ROW:
                self._skip(settings, "the likelier changes gained nothing")
                continue
            self._challenge(settings, may_win=True)
            losses = 0 if self._best == settings else losses + 1
        eager = choices.eager(self._best if choices.fixed else first)
        if eager != self._best and choices.pytorch_could_win:
            self._challenge(eager, may_win=True)
        notes = self._what_batch_requests_would_gain() if choices.could_batch_requests else []
        return Found(self._best, tuple(self._trials), tuple(notes))

    def _what_batch_requests_would_gain(self) -> list[str]:
        merging = replace(self._best, layout=Layout.GLUE, batch_requests=True)
        if (comparison := self._challenge(merging, may_win=False)) is None:
            return []
        gain = describe_ratio(comparison.at_highest_load.median, comparison.at_highest_load.range)
        return [
            f"With batch_requests = True, {max(self._loads)} clients would get {gain} times the throughput. "
            "Set it only if your Python treats rows independently, as it did for the samples and probes."
        ]

    def _skip(self, settings: ServingSettings, reason: str) -> None:
        self._trials.append(Trial(settings.describe(), f"not run: {reason}", {}, None))

    def _challenge(self, settings: ServingSettings, may_win: bool) -> _Comparison | None:
        """Tries `settings` against the best so far, and makes them the best if `may_win` and they are clearly faster.

        Records the trial. Returns None if there is no time left, or if they fail to load or answer wrongly.
        """
        start = time.monotonic()
        if start + self._trial_seconds > self._deadline:
            self._skip(settings, "no time left")
            return None
        try:
            meter = self._load(settings)
        except CheckFailedError as error:
            self._trials.append(Trial(settings.describe(), f"failed: {error}", {}, None))
            return None
        comparison = self._compare(meter)
        score = comparison.score
        wins = may_win and score.is_a_gain(_WORTHWHILE_GAIN)
        outcome = "for comparison"
        if may_win:
            outcome = "the new best" if wins else "not clearly faster"
        self._trials.append(Trial(settings.describe(), outcome, comparison.throughput, score.median, score.range))
        logger.info("  %s times the best so far: %s", describe_ratio(score.median, score.range), outcome)
        if wins:
            self._best, self._meter, meter = settings, meter, self._meter
        unload(meter.entry)
        self._trial_seconds = time.monotonic() - start
        return comparison

    def _compare(self, challenger: Meter) -> _Comparison:
        """Measures the challenger and the best so far in alternating rounds, at every load.

        It stops when the result is clear, or when the rounds or the time run out.
        """
        best = self._meter
        counts = {clients: best.is_slow_with(clients) or challenger.is_slow_with(clients) for clients in self._loads}
        contestants = {
            (meter, clients): functools.partial(meter.read, clients, SHORT_WINDOW_SECONDS, counts[clients])
            for clients in self._loads
            for meter in (challenger, best)
        }

        def scores(meter: Meter) -> list[float]:
            return list(map(self._score, zip(*(readings[meter, clients] for clients in self._loads), strict=True)))

        def throughputs(meter: Meter, clients: int) -> list[float]:
            return [reading.throughput for reading in readings[meter, clients]]

        for done, readings in enumerate(in_rounds(contestants, warm_up=False), 1):  # noqa: B007
            score = Ratio.of(scores(challenger), scores(best))
            is_late = done >= MIN_ROUNDS and time.monotonic() > self._deadline
            if score.is_settled(_WORTHWHILE_GAIN) or done == _MAX_ROUNDS or is_late:
                break
        highest = max(self._loads)
        return _Comparison(
            score,
            {str(clients): statistics.median(throughputs(challenger, clients)) for clients in self._loads},
            Ratio.of(throughputs(challenger, highest), throughputs(best, highest)),
        )

    def _score(self, readings: Sequence[Reading]) -> float:
        tuning = self._options.tuning

        def score(reading: Reading) -> float:
            # Steep, so that no gain in throughput pays for going over the budget.
            penalty = min(1, (tuning.latency_budget or reading.p95_ms) / reading.p95_ms) ** 8
            return penalty * (1 / reading.p95_ms if tuning.strategy == Strategy.LATENCY else reading.throughput)

        return statistics.geometric_mean(map(score, readings))

    def _load(self, settings: ServingSettings) -> Meter:
        logger.info("Trying %s", settings.describe())
        survey = self._survey
        models = self._stages.write_models(self._folder, next(self._names), settings)
        entry = Entry(self._url, models[0], 1, survey.interface, models)
        with loading(entry, is_ensemble=settings.layout == Layout.ENSEMBLE):
            samples = [call for call in survey.calls if call.is_sample][:_CHECKED_CALLS]
            self._stages.require_right(entry, samples)
            requests = usual_requests(survey.calls, survey.interface.max_batch_size > 0)
            return Meter(entry, requests, self._options.programs.perf_analyzer)
