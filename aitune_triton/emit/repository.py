"""Writes the models of one build into a folder, as often as there are settings to try."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..machine import distributions_of, file_digest
from ..releases import Release
from ..results.capture import Survey, UserModel
from ..results.manifest import CALLS_FILE, MANIFEST_FILE, PART_VERSION, Manifest
from ..results.report import ServedModel
from ..results.settings import Settings
from ..results.tuning import GraphFile, Tuning
from ..runtime.bundle import SOURCE_FOLDER
from ..runtime.specs import SERVING_FILE, Serving
from ..runtime.storage import write_json
from ..runtime.wire import count_rows
from ..stored_calls import EntryCall, size_in_bytes, write_calls
from .bundling import write_bundle
from .configs import write_config
from .layout import GRAPHS_FOLDER, ModelPlan, Planner
from .shared_weights import write_with_shared_weights

_MOST_STORED_BYTES = 32 << 20
_SHARED_MEMORY_FLOOR = 64 << 20


@dataclass(frozen=True)
class Naming:
    name: str
    version: int = 1
    part_prefix: str = ""
    shares_config: bool = False
    """Other versions are served under the entry's config."""


@dataclass(frozen=True)
class Emitted:
    manifest: Manifest
    models: tuple[ServedModel, ...]


class Emitter:
    """`scratch` is on the file system of the folders written, so that large files are linked, not copied."""

    def __init__(
        self, scratch: Path, model: UserModel, survey: Survey, tuning: Tuning, release: Release, is_mostly_tuned: bool
    ) -> None:
        self._scratch = scratch
        self._has_accept_file = bool(model.accept and model.source)
        self._survey = survey
        self._tuning = tuning
        self._release = release
        self._is_mostly_tuned = is_mostly_tuned
        self._bundle = write_bundle(scratch / "bundle", model)
        self._graph_folders: dict[tuple[str, ...], Path] = {}
        self.notes = self._bundle.notes

    def write_models(self, folder: Path, naming: Naming, settings: Settings) -> list[ModelPlan]:
        """Only what Triton reads."""
        planner = Planner(naming.name, naming.part_prefix, self._tuning, settings)
        plans = planner.plan(self._serving(settings), self._survey.why_not_merged)
        for plan in plans:
            version = folder / _version_folder(plan, naming)
            if plan.graph:
                # ONNX's loaders refuse external weights that have another link.
                is_single_file = len(list(plan.graph.path.parent.iterdir())) == 1
                shutil.copytree(plan.graph.path.parent, version, copy_function=link if is_single_file else shutil.copy)
            elif plan.serving:
                shutil.copytree(self._scratch / "bundle", version, copy_function=link)
                write_json(version / SERVING_FILE, plan.serving)
                if plan.own_graphs:
                    shutil.copytree(self._graphs_of(plan), version / GRAPHS_FOLDER, copy_function=link)
            else:
                version.mkdir(parents=True)
            calls = () if naming.shares_config else self._survey.calls  # One version's inputs may fail in another.
            write_config(version.parent, plan, naming.name, calls, self._release)
        return plans

    def write(self, folder: Path, naming: Naming, settings: Settings) -> Emitted:
        """`folder` is empty."""
        plans = self.write_models(folder, naming, settings)
        entry_folder = folder / _version_folder(plans[0], naming)
        write_calls(entry_folder / CALLS_FILE, _worth_storing(self._survey.calls))
        python_folders = tuple(_version_folder(plan, naming) for plan in plans if plan.serving)
        # The entry's warm-up goes when another version is added.
        files = sorted(p for p in folder.rglob("*") if p.is_file() and p.parent != folder / naming.name / "warmup")
        manifest = Manifest(
            name=naming.name,
            version=naming.version,
            models=tuple(plan.name for plan in plans),
            interface=plans[0].serving.interface if plans[0].serving else self._survey.interface,
            settings=settings,
            tolerance=self._tuning.tolerance,
            triton_release=self._release.name,
            device=self._tuning.device,
            plans={plan.name: plan.graph.built_with for plan in plans if plan.graph and plan.graph.built_with},
            python_folders=python_folders,
            accept_file=f"{python_folders[0]}/{SOURCE_FOLDER}/{self._bundle.source_file}"
            if self._has_accept_file
            else None,
            libraries=distributions_of(list(sys.modules)),
            shared_memory_bytes=self._shared_memory(plans),
            checksums={str(path.relative_to(folder)): file_digest(path) for path in files},
        )
        write_json(entry_folder / MANIFEST_FILE, manifest)
        return Emitted(manifest, self._describe(plans))

    def _serving(self, settings: Settings) -> Serving:
        bundle = self._bundle
        return Serving(
            role="glue",
            interface=self._survey.interface,
            source_file=bundle.source_file,
            model_is_saved=bundle.model_is_saved,
            python=bundle.python,
            device=self._tuning.device,
            # Where the graphs do the work, PyTorch's idle threads would only spin on their cores.
            threads=1 if settings.uses_graphs and self._is_mostly_tuned else settings.threads,
            graph_threads=settings.threads,
            modules={},
        )

    def _graphs_of(self, plan: ModelPlan) -> Path:
        if (key := tuple(plan.own_graphs)) not in self._graph_folders:
            self._graph_folders[key] = self._scratch / f"graphs-{len(self._graph_folders)}"
            paths = {name: graph.path for name, graph in plan.own_graphs.items()}
            write_with_shared_weights(paths, self._graph_folders[key], packs=self._tuning.device == "cpu")
        return self._graph_folders[key]

    def _shared_memory(self, plans: Sequence[ModelPlan]) -> int:
        """Each Python instance holds its largest batch, and a graph's tensors; twice, as regions fragment."""
        rows = self._survey.interface.max_batch_size
        batch = max(
            (size_in_bytes(call.request) + size_in_bytes(call.answer)) * max(rows // count_rows(call.request), 1)
            for call in self._survey.calls
            if count_rows(call.request)
        )
        graph = sum(plan.graph.largest_exchange for plan in plans if plan.graph)
        return _SHARED_MEMORY_FLOOR + 2 * (batch + graph) * sum(plan.instances for plan in plans if plan.serving)

    def _describe(self, plans: Sequence[ModelPlan]) -> tuple[ServedModel, ...]:
        entry = plans[0]
        candidates = {f.path: m.candidate for m in self._tuning.modules for graph in m.graphs for f in graph.files}

        def describe(name: str, source: ModelPlan | GraphFile, graph: GraphFile | None) -> ServedModel:
            reads = {tensor for step in entry.steps if step.model == name for tensor in step.inputs.values()}
            fed_by = tuple(step.model for step in entry.steps if reads.intersection(step.outputs.values()))
            return ServedModel(
                name,
                source.backend,
                graph.module if graph else None,
                candidates[graph.path] if graph else None,
                source.max_batch_size,
                source.why_not_merged,
                in_process=source is graph,
                fed_by=() if source is entry else fed_by or (entry.name,),
            )

        own = (describe(f"{GRAPHS_FOLDER}/{name}.onnx", file, file) for name, file in entry.own_graphs.items())
        return (*(describe(plan.name, plan, plan.graph) for plan in plans), *own)


def link(source: str, target: str) -> None:
    """Small files are copied, so that editing one does not change its twin."""
    try:
        (os.link if Path(source).stat().st_size > 1 << 20 else shutil.copyfile)(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _version_folder(plan: ModelPlan, naming: Naming) -> str:
    return f"{plan.name}/{naming.version if plan.name == naming.name else PART_VERSION}"


def _worth_storing(calls: Sequence[EntryCall]) -> list[EntryCall]:
    stored: list[EntryCall] = []
    total = 0
    for call in calls:
        size = size_in_bytes(call.request) + size_in_bytes(call.answer)
        if not stored or total + size <= _MOST_STORED_BYTES:
            stored.append(call)
            total += size
    return stored
