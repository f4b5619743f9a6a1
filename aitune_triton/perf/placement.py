"""The settings that a build chooses by rule, and the changes to them that are worth a trial."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ..backends.target import Target
from ..records.inspection import Inspection
from ..records.options import Layout, Strategy, TuneOptions
from ..records.settings import ServingSettings
from ..records.survey import Survey
from ..records.tuning import TunedModule, Tuning
from ..runtime.graphs.run_step import WHOLE_RUN

Move = Callable[[ServingSettings], ServingSettings | None]

# A hop to another Triton model costs about a millisecond.
_WORTH_A_HOP_SECONDS = 0.02
_MOSTLY_TUNED = 0.8
_OUT_OF_PYTORCHS_REACH = 1.2
_MAX_GPU_INSTANCES = 4
_SLOTS, _SLOTS_OF_A_LOOP, _MAX_SLOTS_FOR_BATCHES = 16, 64, 128


def is_mostly_tuned(inspection: Inspection, tuning: Tuning) -> bool:
    tuned = {module.path for module in tuning.modules}
    share = sum(info.share for info in inspection.modules if info.object_path in tuned)
    in_modules = sum(info.share for info in inspection.get_modules())
    return WHOLE_RUN in tuned or (bool(tuned) and share >= _MOSTLY_TUNED * in_modules)


@dataclass(frozen=True)
class Choices:
    """What can be varied for one tuned model on this machine."""

    tuning: Tuning
    options: TuneOptions
    target: Target
    cores: int
    survey: Survey
    fixed: ServingSettings | None = None
    """Those of another version, with which the entry's config is shared."""
    batch_requests: bool = False
    is_measured: bool = False
    """The figures of the report hold for this machine's cores, so the settings name their number."""

    def first(self) -> ServingSettings:
        """Returns the usual settings: one instance with all threads, and a glue's graphs in its own process."""
        settings = replace(
            self.fixed or ServingSettings(Layout.GLUE),
            uses_graphs=bool(self.tuning.modules),
            interleaves=self.survey.why_not_interleaved is None,
            slots=self._slots(),
            batch_requests=self.batch_requests,
        )
        if self.is_measured:
            settings = replace(settings, threads=settings.threads or self.cores)
        if self.tuning.layout == Layout.ENSEMBLE and not self.why_not_an_ensemble:
            return replace(settings, layout=Layout.ENSEMBLE, in_process=())
        return self._as_glue(settings)

    @property
    def why_not_an_ensemble(self) -> str | None:
        """Says why a model that is proven as an ensemble is served as a glue, whatever their speed."""
        if self.options.layout == Layout.AUTO and any(map(self.target.prefers_a_glue, self.tuning.files)):
            return "an ensemble could not pass over code that was compiled for another machine"
        return next(filter(None, (file.why_only_in_glue for file in self.tuning.files)), None)

    @property
    def rival_layout(self) -> ServingSettings | None:
        """The settings of a glue that may be faster than the usual ensemble, or None if there is no such choice.

        A glue saves the way through several processes.
        """
        first, options = self.first(), self.options
        is_open = options.layout == Layout.AUTO and options.strategy != Strategy.FIRST and not self.fixed
        return self._as_glue(first) if first.layout == Layout.ENSEMBLE and is_open and self._movable() else None

    def _as_glue(self, settings: ServingSettings) -> ServingSettings:
        return replace(settings, layout=Layout.GLUE, in_process=tuple(module.path for module in self._movable()))

    def _slots(self) -> int:
        """Returns enough for two batches, and for twice the load that was asked for. Loops gain from company."""
        has_a_loop = self.survey.interface.has_many_responses or any(
            module.runs_in_a_loop for module in self.tuning.modules
        )
        two_batches = min(2 * self.survey.interface.max_batch_size, _MAX_SLOTS_FOR_BATCHES)
        return max(_SLOTS_OF_A_LOOP if has_a_loop else _SLOTS, two_batches, 2 * max(self.options.concurrency))

    def eager(self, settings: ServingSettings) -> ServingSettings:
        return replace(settings, layout=Layout.GLUE, uses_graphs=False, in_process=())

    def baseline(self) -> ServingSettings:
        """Returns what a gain is measured against: PyTorch in the Python backend, request by request."""
        return ServingSettings(Layout.GLUE, uses_graphs=False, threads=self.cores, slots=self._slots(), max_queue=0)

    @property
    def could_batch_requests(self) -> bool:
        """Whether the user has not set `batch_requests`, though its claim holds."""
        return self.survey.allows_batch_requests and not self.batch_requests and max(self.options.concurrency) > 1

    @property
    def pytorch_could_win(self) -> bool:
        """Whether PyTorch is allowed, and not every graph was well ahead of it in one process."""
        is_ahead = all((module.speedup or 0) > _OUT_OF_PYTORCHS_REACH for module in self.tuning.modules)
        return self.options.allows_pytorch and not is_ahead

    def moves(self, latency: float) -> Iterator[Move]:
        """Yields the changes to try, the likeliest gains first. `latency` is that of one request alone, in seconds."""
        if self.options.strategy == Strategy.FIRST:
            return
        on_cpu, clients = self.tuning.device == "cpu", max(self.options.concurrency)
        most = 1 if self.fixed else min(clients, self.cores if on_cpu else _MAX_GPU_INSTANCES)
        yield functools.partial(self._other_placement, latency)
        for doubling in range(1, most.bit_length()):
            yield functools.partial(self._more_instances, 2**doubling)
        if self.fixed:
            return
        if clients > 1:
            # Long enough for the clients of the last batch to come back, and a small loss for one that is alone.
            share = 0.02 if min(self.options.concurrency) == 1 else 0.2
            delay = int(min(latency * share, 0.01) * 1e6)
            yield lambda best: replace(best, queue_delay_us=delay) if best.layout == Layout.ENSEMBLE else None
        if on_cpu and self.cores >= 4:
            yield lambda best: replace(best, threads=best.threads // 2) if best.threads > 1 else None

    def _more_instances(self, count: int, best: ServingSettings) -> ServingSettings | None:
        if best.instances * 2 != count:
            return None
        return replace(best, instances=count, threads=max(1, self.cores // count))

    def _other_placement(self, latency: float, best: ServingSettings) -> ServingSettings | None:
        if best.layout == Layout.ENSEMBLE and self.options.layout == Layout.AUTO:
            return self._as_glue(best)
        if latency < _WORTH_A_HOP_SECONDS:
            return None
        staying = [module for module in self._movable() if _holds_state(module) or module.graphs[0].files[0].needs]
        moved = self._placed(best, tuple(module.path for module in staying))
        return moved if moved.in_process != best.in_process else None

    def _placed(self, settings: ServingSettings, in_process: tuple[str, ...]) -> ServingSettings:
        layout = Layout.GLUE if in_process or self.why_not_an_ensemble else self.tuning.layout
        return replace(settings, layout=layout, in_process=in_process)

    def _movable(self) -> list[TunedModule]:
        modules, may_move = self.tuning.modules, self.target.may_run_in_glue
        return [module for module in modules if may_move(module.graphs[0].files[0], self.options)]


def _holds_state(module: TunedModule) -> bool:
    """Tells whether it rewrites an object such as a KV cache, which would cross processes at every token."""
    return any(graph.contract.outcome.rewritten_objects for graph in module.graphs)
