"""Tries settings on a live server, each against the best so far, by what a client measures."""

import contextlib
import itertools
import logging
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from tritonclient.utils import InferenceServerException

from ..errors import CheckFailedError
from ..records.capture import Survey
from ..records.options import BuildOptions, Layout, Strategy
from ..records.report import Trial
from ..records.settings import ServingSettings
from ..records.stored_calls import EntryCall
from ..server.entry import Entry
from ..server.lifetime import running_server
from .meter import Meter, Reading, usual_requests
from .placement import Choices

logger = logging.getLogger(__name__)

# After each round, the ratios beyond which no further round is needed.
_DECISIVE = ((0.97, 1.25), (1.02, 1.12), (1.04, 1.04))
_CLEAR_WIN = _DECISIVE[-1][1]
_CHECKED_CALLS = 3
_MOST_LOSSES_IN_A_ROW = 2


@dataclass(frozen=True)
class Found:
    """The best settings, and the trials that led to them."""

    settings: ServingSettings
    trials: tuple[Trial, ...] = ()
    gain_over_eager: dict[str, float] | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Duel:
    """A challenger's speed, alone and over that of the best so far."""

    ratio: float
    throughput: dict[str, float]
    ratio_by_load: dict[str, float]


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

    def run(self, choices: Choices) -> Found:
        first = choices.first()
        self._folder.mkdir()
        self._deadline = time.monotonic() + self._options.search_time
        flags = ["--model-control-mode=explicit"]
        with running_server(
            self._folder, self._options.programs.tritonserver, flags, table=choices.target.backends
        ) as server:
            self._url = server.url
            found = self._search(replace(first, threads=first.threads or choices.cores), choices)
        shutil.rmtree(self._folder)
        return found

    def _search(self, first: ServingSettings, choices: Choices) -> Found:
        start = time.monotonic()
        self._best, self._meter = first, self._load(first)
        throughput = {str(clients): self._meter.glance(clients).throughput for clients in self._loads}
        self._trials.append(Trial(first.describe(), "the starting point", throughput, None))
        trial_seconds, notes = 1.5 * (time.monotonic() - start), []
        losses = 0
        for move in choices.moves(self._meter.latency):
            if (settings := move(self._best)) in (None, self._best):
                continue
            assert settings is not None
            if losses == _MOST_LOSSES_IN_A_ROW:
                self._trials.append(
                    Trial(settings.describe(), "not run: the likelier changes gained nothing", {}, None)
                )
            elif time.monotonic() + 2.5 * trial_seconds > self._deadline:  # PyTorch's own trials are still to come.
                self._trials.append(Trial(settings.describe(), "not run: no time left", {}, None))
            else:
                start = time.monotonic()
                self._challenge(settings, may_win=True)
                trial_seconds, losses = time.monotonic() - start, 0 if self._best == settings else losses + 1
        eager = choices.eager(self._best if choices.fixed else first)
        one_by_one = replace(choices.eager(first), instances=1, interleaves=False, batch_requests=False)
        if eager != self._best and choices.pytorch_could_win:
            self._challenge(eager, may_win=True)
        duel = None
        if time.monotonic() + trial_seconds / 2 < self._deadline:
            duel = self._challenge(one_by_one, may_win=False)
        else:
            notes.append("The gain over eager PyTorch was not measured within --search-time.")
        if choices.could_batch_requests and time.monotonic() + trial_seconds / 2 < self._deadline:
            notes += self._what_batch_requests_would_gain()
        gain = duel and {clients: 1 / ratio for clients, ratio in duel.ratio_by_load.items()}
        return Found(self._best, tuple(self._trials), gain or None, tuple(notes))

    def _what_batch_requests_would_gain(self) -> list[str]:
        merging = replace(self._best, layout=Layout.GLUE, batch_requests=True)
        if (duel := self._challenge(merging, may_win=False)) is None:
            return []
        clients = str(max(self._loads))
        return [
            f"With batch_requests = True, {clients} clients would get {duel.ratio_by_load[clients]:.2f} times the "
            "throughput. Set it only if your Python treats rows independently, as it did for the samples and probes."
        ]

    def _challenge(self, settings: ServingSettings, may_win: bool) -> _Duel | None:
        try:
            meter = self._load(settings)
        except CheckFailedError as error:
            self._trials.append(Trial(settings.describe(), f"failed: {error}", {}, None))
            return None
        duel = self._duel(meter)
        wins = may_win and duel.ratio > _CLEAR_WIN
        outcome = "the new best" if wins else "not clearly faster" if may_win else "for comparison"
        self._trials.append(Trial(settings.describe(), outcome, duel.throughput, duel.ratio))
        logger.info("  %.2f times the best so far: %s", duel.ratio, outcome)
        if wins:
            self._best, self._meter, meter = settings, meter, self._meter
        self._unload(meter.entry)
        return duel

    def _duel(self, challenger: Meter) -> _Duel:
        rounds: list[dict[Meter, list[Reading]]] = []
        for number, (low, high) in enumerate(_DECISIVE):
            rounds.append({challenger: [], self._meter: []})
            for clients in self._loads:
                for meter in (challenger, self._meter)[:: -1 if number % 2 else 1]:
                    rounds[-1][meter].append(meter.glance(clients))
            ratio = statistics.median(self._score(r[challenger]) / self._score(r[self._meter]) for r in rounds)
            if not low < ratio < high or time.monotonic() > self._deadline:
                break
        places = {str(clients): place for place, clients in enumerate(self._loads)}
        return _Duel(
            ratio,
            {n: statistics.median(r[challenger][i].throughput for r in rounds) for n, i in places.items()},
            {
                n: statistics.median(r[challenger][i].throughput / r[self._meter][i].throughput for r in rounds)
                for n, i in places.items()
            },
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
        with self._unloaded_on_failure(entry), entry.connect() as client, ThreadPoolExecutor() as pool:
            list(pool.map(client.load_model, models[:1] if settings.layout == Layout.ENSEMBLE else models))
            samples = [call for call in survey.calls if call.is_sample][:_CHECKED_CALLS]
            self._stages.require_right(entry, samples)
            requests = usual_requests(survey.calls, survey.interface.max_batch_size > 0)
            return Meter(entry, requests, self._options.programs.perf_analyzer)

    @contextlib.contextmanager
    def _unloaded_on_failure(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except (InferenceServerException, CheckFailedError) as error:
            self._unload(entry)
            raise CheckFailedError(f"Triton did not serve it: {error}") from None

    def _unload(self, entry: Entry) -> None:
        with entry.connect() as client:
            for model in entry.models:
                with contextlib.suppress(InferenceServerException):
                    client.unload_model(model)
