"""Works out the entry model's interface, and collects the calls that everything later is checked with."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from ...errors import BadInputError
from ...records.options import TuneOptions
from ...records.stored_calls import EntryCall
from ...records.survey import Survey
from ...records.user_model import UserModel
from ...runtime.declared_shapes import BatchDim
from ...runtime.specs import Field, Interface
from ...runtime.state.snapshot import Snapshot
from ...runtime.values.limits import USUAL_ACCEPTED_ROWS
from ...runtime.values.refusal import RefusedError
from ...runtime.values.wire import Arrays, check_bounds
from ..loading.declared import Declared, read_declared, resolve_bounds
from ..loading.samples import Samples, read_samples
from .answering import Answerer
from .batch_axis import find_batch_axes
from .batch_claim import why_claim_is_false
from .batch_size import largest_useful_batch
from .declared_inputs import option_probes, without_free_lists
from .first_call import enter_usual_state, find_set_up
from .growth import grow
from .interleaving import why_not_interleaved
from .probes import Axes, Probe, ProbeMaker, one_of_each_form, other_flags, resize, sizes_of
from .rows import why_merging_changes_answers, why_no_batch
from .sequences import survey_sequences
from .statelessness import depends_on_seed, require_stateless

LEAST_DEFAULT_BATCH = 8
BatchSearch = Callable[[Sequence[Arrays], Callable[[], int]], int]


class Memory(Protocol):
    """Gives back what an earlier build of the same model found, or else runs the function and keeps its result."""

    def survey(self, samples: object, run: Callable[[], Survey]) -> Survey: ...

    def batch_size(self, requests: object, search: Callable[[], int]) -> int: ...


def survey_model(
    model: UserModel, options: TuneOptions, memory: Memory, measures: bool, searches: bool = False
) -> tuple[Survey, Declared]:
    """Surveys a newly loaded model, and leaves it in the state in which the server starts each request.

    With `measures`, the largest batch is searched for. With `searches`, the claim of `batch_requests` is checked even
    if the user has not made it.
    """
    if model.pipeline.has_sequences:
        survey, declared = survey_sequences(model)
        return memory.survey([(call.request, call.answer) for call in survey.calls], lambda: survey), declared
    fresh = Snapshot(model.pipeline.model, model.namespaces)
    samples = read_samples(model.pipeline, model.samples, options.max_depth)
    model.pipeline.find_modules_again()
    declared = read_declared(model.dynamic_shapes, model.pipeline, [field.name for field in samples.interface.inputs])
    if fresh.had_lazy_parameters:
        fresh = Snapshot(model.pipeline.model, model.namespaces)
    surveyor = _Surveyor(model, samples, declared, options)
    search = memory.batch_size if measures else None
    samples_today = surveyor.answered_samples(fresh)
    survey = memory.survey((samples_today, measures, searches), lambda: surveyor.survey(fresh, search, searches))
    enter_usual_state(model, surveyor.answer, survey.calls[0].request, survey.set_up)
    return survey, declared


class _Surveyor:
    """Builds up the interface while it runs the samples and the probes."""

    def __init__(self, model: UserModel, samples: Samples, declared: Declared, options: TuneOptions) -> None:
        self._model = model
        self._samples = samples
        self._declared = declared
        self._options = options
        self._requests = [sample.request for sample in samples.kept]
        interface = replace(samples.interface, api=model.api, sampling_rate=model.sampling_rate)
        self._answerer = Answerer(model.pipeline, interface)
        self.answer, self._compare = self._answerer.answer, self._answerer.compare
        self._changed_by_samples: list[str] = []
        self._own_limits: list[str] = []
        self._notes = list(samples.notes)

    @property
    def _interface(self) -> Interface:
        return self._answerer.interface

    def answered_samples(self, fresh: Snapshot) -> list[tuple[Arrays, Arrays]]:
        pairs = [(request, self.answer(request)) for request in self._requests]
        self._changed_by_samples = list(fresh.changes())
        fresh.restore()
        return pairs

    def survey(self, fresh: Snapshot, search: BatchSearch | None, checks_claim: bool) -> Survey:
        """Runs the checks and the probes, and leaves the model as `fresh` has it."""
        model, requests = self._model, self._requests
        flags = other_flags(self._interface, requests)
        require_stateless(
            model.pipeline.modules, self.answer, requests, flags, fresh, self._changed_by_samples, self._compare
        )
        set_up = find_set_up(model, self.answer, requests, self._compare)
        usual = enter_usual_state(model, self.answer, requests[0], set_up)
        seeded = depends_on_seed(self.answer, requests, self._compare)
        axes = self._batch_axes()
        max_rows = self._max_rows(axes, search)
        self._bind_declared(max_rows)
        probes = list(self._probes(axes, max_rows))
        kept: dict[str, Any] = {}
        calls = self._answerer.collect(probes, lambda: kept.update(dict.fromkeys(usual.changes())))
        self._notes += self._answerer.notes
        answerer = self._answerer
        no_batch = why_no_batch(self._interface.inputs, answerer.outputs, axes, calls, bool(answerer.streams))
        self._complete_interface(axes, 0 if no_batch else max_rows)
        why_not_merged = self._why_not_merged(seeded, no_batch, calls, max_rows)
        why_claim_fails: str | None = why_not_merged or "it was not checked"
        if not why_not_merged and (model.batch_requests or checks_claim):
            why_claim_fails = why_claim_is_false(self.answer, probes, self._compare)
        if model.batch_requests and why_claim_fails:
            raise BadInputError(
                f"batch_requests is set, but the code cannot be called once for several requests: {why_claim_fails}. "
                "Remove it: the calls of graphs are batched without it."
            )
        why_no_turns = why_not_interleaved(model, self.answer, calls[0], self._compare)
        model.pipeline.reset = lambda: None
        fresh.restore()
        most_rows = 0 if why_not_merged or self._has_a_row_limit(axes) else USUAL_ACCEPTED_ROWS
        interface = replace(self._interface, merges=why_not_merged is None, seeded=seeded, most_rows=most_rows)
        kept_values, notes, own_limits = map(tuple, (kept, self._notes, self._own_limits))
        survey = Survey(interface, calls, why_not_merged, kept_values, notes, own_limits, why_no_turns, set_up)
        written = usual.large_objects_among([*self._changed_by_samples, *kept])
        return replace(survey, allows_batch_requests=not why_claim_fails, written_objects=tuple(sorted(written)))

    def _why_not_merged(
        self, seeded: bool, no_batch: str | None, calls: Sequence[EntryCall], max_rows: int
    ) -> str | None:
        if seeded:
            self._notes.append("The model draws random numbers. A request may set the parameter 'seed'.")
        if self._answerer.streams:
            return "run() yields"
        if seeded:
            return "it draws random numbers, and each request has its own seed"
        usual = [call for call in calls if not call.is_beyond]
        return no_batch or why_merging_changes_answers(self.answer, usual, max_rows, self._compare)

    def _has_a_row_limit(self, axes: Axes) -> bool:
        is_declared = any((bound.input, bound.axis) in axes for bound in self._interface.bounds)
        return bool(self._options.max_batch_size or self._declared.max_batch_size or is_declared)

    def _complete_interface(self, axes: Axes, max_batch_size: int) -> None:
        if not self._answerer.outputs:
            raise BadInputError("run() yielded nothing for any sample. Give a sample that makes it yield.")
        dynamic = {*axes, *((bound.input, bound.axis) for bound in self._interface.bounds)}
        self._answerer.interface = replace(
            self._interface,
            inputs=tuple(_with_dynamic_axes(field, dynamic) for field in self._interface.inputs),
            outputs=tuple(
                _with_dynamic_axes(f, {(f.name, 0)} if max_batch_size else set())
                for f in self._answerer.outputs.values()
            ),
            results=tuple(self._answerer.results),
            max_batch_size=max_batch_size,
            streams=bool(self._answerer.streams),
            takes_values_once=max_batch_size > 0 and not all(field.shape for field in self._interface.inputs),
        )

    def _batch_axes(self) -> Axes:
        found = find_batch_axes(self.answer, self._requests, self._compare)
        found = without_free_lists(found, self._interface, self._requests, self.answer)
        entry = self._declared.entry
        named = tuple((name, axis) for name in entry for axis, dim in entry[name].items() if isinstance(dim, BatchDim))
        return found if set(named) <= set(found) else named

    def _max_rows(self, axes: Axes, search: BatchSearch | None) -> int:
        if asked := self._options.max_batch_size or self._declared.max_batch_size:
            return asked
        least = max([LEAST_DEFAULT_BATCH, *(size or 0 for axis in axes for size in sizes_of(axis, self._requests))])
        if search is None or not axes:
            return least
        base, budget = one_of_each_form(self._requests)[0], self._options.latency_budget
        return search(self._requests, lambda: largest_useful_batch(self.answer, base, axes, least, budget))

    def _bind_declared(self, max_rows: int) -> None:
        shapes = [_shapes(request) for request in self._requests]
        bounds = resolve_bounds(self._declared.entry, shapes, max_rows)
        for sample in self._samples.kept:
            try:
                check_bounds(_shapes(sample.request), bounds)
            except RefusedError as error:
                raise BadInputError(f"Sample {sample.number} is outside dynamic_shapes: {error}.") from None
        self._answerer.interface = replace(self._interface, bounds=bounds)

    def _probes(self, axes: Axes, max_rows: int) -> Iterable[Probe]:
        for sample in self._samples.kept:
            too_long = {axis: max_rows for axis in axes if (sizes_of(axis, [sample.request])[0] or 0) > max_rows}
            yield Probe(resize(sample.request, too_long), f"sample {sample.number}", typical=True, must_run=True)
        maker = ProbeMaker(self._interface, self._requests, axes, max_rows)
        yield from maker.probes()
        streams = bool(self._answerer.streams)
        yield from option_probes(self._interface, self._requests, self.answer, self._compare, streams)
        directions = list(maker.directions())
        for direction, growth in zip(directions, grow(directions, self._answerer.answer_if_taken), strict=True):
            self._own_limits += [growth.limit] if growth.limit else []
            self._notes += [growth.note] if growth.note else []
            for size, request in growth.requests:
                yield Probe(request, f"{direction.description} at {size}", must_answer=False, is_beyond=True)


def _shapes(request: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in request.items()}


def _with_dynamic_axes(field: Field, axes: set[tuple[str, int]]) -> Field:
    # A config cannot declare size 0.
    shape = tuple(-1 if (field.name, axis) in axes or not size else size for axis, size in enumerate(field.shape))
    return replace(field, shape=shape)
