"""Chooses the layout and the modules to tune, and checks the choice on whole answers."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from ..backends.precisions import roughness, tolerance_for
from ..checks.comparison import Judge
from ..errors import AituneError, BadInputError, summarize
from ..records.capture import Recording, Survey, UserModel
from ..records.inspection import Inspection, ModuleInfo, display_path, heavy_modules
from ..records.options import Layout
from ..records.stored_calls import SEED
from ..records.tolerance import Tolerance
from ..records.tuning import Attempt, Status, TunedModule, Tuning
from ..runtime.dispatch.proxy import Proxy
from ..runtime.dispatch.run_step import WHOLE_RUN, through_run_step
from ..runtime.dispatch.stand_in import installed
from ..runtime.pipeline import Pipeline
from ..runtime.values.discovery import find_modules
from ..runtime.values.dtypes import own_precision
from .ensemble_obstacles import why_no_ensemble
from .graph_choice import WholeRun
from .module_tuner import ModuleResult, ModuleTuner, TuningContext
from .replay import open_graph

logger = logging.getLogger(__name__)

Record = Callable[[Pipeline, Mapping[str, torch.nn.Module]], list[Recording]]


class Search:
    def __init__(
        self, model: UserModel, survey: Survey, inspection: Inspection, context: TuningContext, record: Record
    ) -> None:
        self._model = model
        self._survey = survey
        self._inspection = inspection
        self._context = context
        self._record = record
        self._own_precisions = {own_precision(f.module) for f in find_modules(model.pipeline.model).values()}
        self._modules: dict[str, torch.nn.Module] = {}
        self._ranked: dict[str, list[TunedModule]] = {}
        self._attempts: dict[tuple[str, str], Attempt] = {}
        self._left: dict[str, str] = {}
        self._gaps: dict[str, Sequence[str]] = {}

    def run(self, obstacle: str | None = None) -> Tuning:
        """`obstacle` is what the caller knows to rule out an ensemble."""
        options = self._context.options
        heavy = self._heavy_under(None, set())
        is_required = options.layout == "ensemble"
        reason = (
            ("--layout glue" if options.layout == "glue" else None)
            or (None if self._context.target.backends else "--backend torch")
            or (None if heavy else "no module is heavy at this --min-share and these depths")
            or obstacle
            or why_no_ensemble(self._survey, "preprocess" in self._model.pipeline.steps, is_required)
            or self._try_ensemble(heavy, is_required)
        )
        if reason is None:
            return self._tuning(Layout.ENSEMBLE, "a trace shows that the dataflow is static")
        if is_required:
            raise BadInputError(f"This model cannot be an ensemble: {reason}. Use --layout auto or glue.")
        if not self._context.target.backends:
            self._left = {info.object_path: "--backend torch" for info in heavy}
            heavy = []
        while heavy:
            self._tune_modules(heavy)
            dropped = self._step_back_until_right(self._model.pipeline, refusals_count=False)
            heavy = [info for path in dropped for info in self._heavy_under(path, set(self._modules))]
        return self._tuning(Layout.GLUE, reason)

    def _heavy_under(self, caller: str | None, seen: set[str]) -> list[ModuleInfo]:
        options, found = self._context.options, []
        for info in heavy_modules(self._inspection, caller, options.min_share):
            if info.object_path not in seen:
                seen.add(info.object_path)
                found += [info] if info.depth >= options.min_depth else self._heavy_under(info.object_path, seen)
        return found

    def _try_ensemble(self, heavy: Sequence[ModuleInfo], is_required: bool) -> str | None:
        pipeline, step = through_run_step(self._model.pipeline)
        (recording,) = self._record(pipeline, {WHOLE_RUN: step})
        context = self._context
        if is_required:
            context = replace(context, target=replace(context.target, races_pytorch=False))
        whole_run = WholeRun({info.object_path: info.module for info in heavy}, is_required)
        self._take(recording, ModuleTuner(recording, context, whole_run).tune())
        self._step_back_until_right(pipeline, refusals_count=True)
        return self._left.pop(WHOLE_RUN, None)

    def _tune_modules(self, heavy: Sequence[ModuleInfo]) -> None:
        while heavy:
            logger.info("Recording %s", ", ".join(display_path(info.object_path) for info in heavy[:4]))
            failed = []
            for recording in self._record(self._model.pipeline, {info.object_path: info.module for info in heavy}):
                result = ModuleTuner(recording, self._context).tune()
                self._take(recording, result)
                # Where the whole is not worth a call to another process, its parts are worth it even less.
                failed += [] if result.ranked or result.lost_race else [recording.path]
            seen = set(self._modules)
            heavy = [info for path in failed for info in self._heavy_under(path, seen)]

    def _take(self, recording: Recording, result: ModuleResult) -> None:
        path = recording.path
        self._modules[path] = recording.module
        self._attempts |= {(path, attempt.candidate): attempt for attempt in result.attempts}
        if result.reason:
            self._left[path] = result.reason
        else:
            self._ranked[path], self._gaps[path] = list(result.ranked), result.gaps

    def _step_back_until_right(self, pipeline: Pipeline, refusals_count: bool) -> list[str]:
        """Returns the modules that went back to PyTorch."""
        dropped = []
        while self._ranked and (problem := self._whole_problem(pipeline, self._ranked, refusals_count)):
            suspects = sorted(self._ranked, key=lambda path: _roughness(self._ranked[path][0]), reverse=True)

            def is_cure(path: str) -> bool:
                return not self._whole_problem(pipeline, self._ranked | {path: self._ranked[path][1:]}, refusals_count)

            path = next(filter(is_cure, suspects[:8] if len(suspects) > 1 else ()), suspects[0])
            key = (path, self._ranked[path].pop(0).candidate)
            self._attempts[key] = replace(self._attempts[key], status=Status.FAILED, reason=f"end to end, {problem}")
            if not self._ranked[path]:
                del self._ranked[path]
                self._left[path] = f"end to end, {problem}"
                dropped.append(path)
        return dropped

    def _whole_problem(
        self, pipeline: Pipeline, ranked: Mapping[str, Sequence[TunedModule]], refusals_count: bool
    ) -> str | None:
        logger.info("Checking whole answers")
        chosen = [variants[0] for variants in ranked.values() if variants]
        interface, target = self._survey.interface, self._context.target
        judge = Judge(interface, self._tolerance(chosen), self._model.accept, pipeline.classes)
        fallbacks: list[str] = []
        proxies = [
            Proxy(
                self._modules[v.path],
                [(g.contract, open_graph(g.files, target)) for g in v.graphs],
                pipeline.classes,
                fallbacks.append,
            )
            for v in chosen
        ]
        with installed(proxies):
            for call in self._survey.calls:
                fallbacks.clear()
                try:
                    problem = judge(call.answer, pipeline.answer(call.request, interface, SEED)).problem
                except AituneError:
                    raise
                except Exception as error:
                    problem = summarize(error)
                if problem or (refusals_count and call.must_answer and fallbacks):
                    return f"on {call.origin}, {problem or fallbacks[0]}"
        return None

    def _tolerance(self, chosen: Sequence[TunedModule]) -> Tolerance:
        options = self._context.options
        return tolerance_for([*self._own_precisions, *(v.precision for v in chosen)], options.rtol, options.atol)

    def _tuning(self, layout: Layout, reason: str) -> Tuning:
        chosen = [variants[0] for variants in self._ranked.values()]
        notes = list(self._context.target.notes)
        for variant in chosen:
            key, name = (variant.path, variant.candidate), display_path(variant.path)
            self._attempts[key] = replace(self._attempts[key], status=Status.CHOSEN, reason="")
            notes += [f"Some calls of {name} stay in PyTorch: {gap}." for gap in self._gaps[variant.path]]
            for precision in set(self._context.options.precisions) - {variant.precision, "fp32"}:
                lost = [a for a in self._attempts.values() if a.module == variant.path and precision in a.candidate]
                if variant.precision in self._own_precisions:
                    why = "; ".join(f"{a.candidate}: {a.reason}" for a in lost) or "only fp32 weights are converted"
                    notes.append(f"{name} stays in {variant.precision}, not {precision} ({why}).")
        attempts, device = tuple(self._attempts.values()), self._context.target.device
        return Tuning(
            layout, reason, device, tuple(chosen), attempts, self._left, self._tolerance(chosen), tuple(notes)
        )


def _roughness(variant: TunedModule) -> tuple[int, float]:
    return roughness(variant.precision), variant.largest_error
