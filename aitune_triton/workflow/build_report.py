"""Puts together a build's report, as it stands before a server has run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..backends.base import Backend, versions_with
from ..emit.bundling import Bundle
from ..emit.repository import Emitted
from ..host.machine import hardware
from ..perf.placement import Choices
from ..perf.serving_search import Found
from ..records.inspection import display_path, module_rows
from ..records.manifest import Manifest, read_versions
from ..records.options import BuildOptions, Layout
from ..records.releases import NEWEST_RELEASE
from ..records.report import Report
from ..records.user_model import UserModel
from ..report.usage import describe_usage
from ..validate.integrity import edited_configs
from .tuning_driver import Tuned

_CORES_WORTH_A_SEARCH = 8


@dataclass(frozen=True)
class Draft:
    """All that the report is made from."""

    options: BuildOptions
    model: UserModel
    tuned: Tuned
    choices: Choices
    found: Found
    bundle: Bundle
    emitted: Emitted
    kept: Sequence[Manifest]
    """The other versions, which stay in the repository."""

    def report(self, seconds: dict[str, float], table: Sequence[Backend]) -> Report:
        """Returns the report, with no validation or measurement yet. `seconds` holds the time of each stage."""
        options, tuning, survey, settings = self.options, self.tuned.tuning, self.tuned.survey, self.found.settings
        in_graphs = tuning.modules if settings.uses_graphs else ()
        slower = {module.path: "served, PyTorch is faster" for module in tuning.modules if not settings.uses_graphs}
        return Report(
            name=options.name,
            version=self.emitted.manifest.version,
            layout=settings.layout,
            layout_reason=self._layout_reason(),
            settings=settings,
            triton_release=self.choices.target.release.name,
            inputs=survey.interface.inputs,
            outputs=survey.interface.outputs,
            modules=module_rows(self.tuned.inspection),
            attempts=tuning.attempts,
            left_in_pytorch=tuning.left_in_pytorch | slower,
            models=self.emitted.models,
            trials=self.found.trials,
            gain_over_eager={},
            why_no_gain=None if options.perf else "--no-perf skips that",
            tolerance=tuning.tolerance,
            uses_accept=self.model.accept is not None,
            notes=tuple(dict.fromkeys(self._notes())),
            warnings=tuple(dict.fromkeys(self._warnings())),
            seconds=seconds,
            versions=versions_with(table),
            hardware=hardware(),
            repository=str(options.out),
            graph_sizes={module.path: tuple(graph.sizes for graph in module.graphs) for module in in_graphs},
            own_limits=survey.own_limits,
            usage=describe_usage(options.out, self.emitted.manifest, survey.calls),
            load_arguments=dict(self.model.load_arguments),
        )

    def _layout_reason(self) -> str:
        tuning, layout = self.tuned.tuning, self.found.settings.layout
        if layout != self.choices.first().layout:
            return "the dataflow is static, but served side by side, this was clearly faster"
        if layout != tuning.layout:
            return f"the dataflow is static, but {self.choices.why_not_an_ensemble}"
        if self.options.model_version and self.options.tuning.layout == Layout.GLUE:
            return "with --model-version, any later version must be able to take its place"
        return tuning.layout_reason

    def _notes(self) -> Iterator[str]:
        """Yields what is worth knowing, and asks for nothing."""
        tuned, options = self.tuned, self.options
        yield from (*self.model.notes, *tuned.survey.notes, *tuned.tuning.notes, *self.bundle.notes, *self.found.notes)
        yield from self._notes_on_batching()
        if not options.perf and self.choices.rival_layout:
            yield "Its graphs may be faster in one process with your code. A build without --no-perf measures that."
        has_many_cores = tuned.tuning.device == "cpu" and self.choices.cores >= _CORES_WORTH_A_SEARCH
        if has_many_cores and not (options.searches or options.instances):
            yield f"One instance has all {self.choices.cores} cores. --search-time 120 tries more instances."

    def _notes_on_batching(self) -> Iterator[str]:
        settings = self.found.settings
        if reason := self.tuned.survey.why_not_interleaved:
            yield f"Requests run one after the other, and their calls are not batched: {reason}."
        elif settings.uses_graphs and settings.layout == Layout.GLUE:
            for module in self.tuned.tuning.modules:
                for why in module.why_not_joined:
                    yield f"Not all calls of {display_path(module.path)} are batched with other requests': {why}."

    def _warnings(self) -> Iterator[str]:
        """Yields what the user may have to act on, each with its remedy."""
        target = self.choices.target
        yield from (*self.tuned.advice, *self.bundle.warnings)
        for file in self.tuned.tuning.files:
            if file.built_with:
                yield from target.backend(file.backend).release_notes(file.built_with, target.release)
        if any(target.backend(m.backend).platform for m in self.emitted.models if m.candidate and not m.in_process):
            yield "Triton runs a package with its own PyTorch. Build inside the image that will serve it."
        if target.release.name > NEWEST_RELEASE:
            yield (
                f"Triton {target.release.name} is newer than any known here, and is taken to be like {NEWEST_RELEASE}. "
                "Run `verify --url` against it."
            )
        yield from self._warnings_of_what_is_replaced()

    def _warnings_of_what_is_replaced(self) -> Iterator[str]:
        options = self.options
        earlier = read_versions(options.out / options.name)
        for name in edited_configs(options.out, [manifest for manifest in earlier if manifest not in self.kept]):
            yield f"{name} had been edited, and was overwritten. Make the edit again if you need it."
        replaced = {manifest.version for manifest in earlier} - {self.emitted.manifest.version}
        if replaced and options.model_version is None:
            yield f"Versions {sorted(replaced)} were replaced too. --model-version keeps the others."
