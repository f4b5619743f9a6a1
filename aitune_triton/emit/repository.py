"""Writes the models of one build into a folder, as often as there are settings to try."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..backends.graph_store import is_stored, save_alone
from ..backends.target import Target
from ..host.files import file_digest
from ..host.libraries import distributions_of
from ..records.example_request import EXAMPLE_FILE, example_request
from ..records.manifest import CALLS_FILE, HELD_OUT_FILE, MANIFEST_FILE, PART_VERSION, Manifest
from ..records.options import Layout
from ..records.report import ServedModel
from ..records.settings import ServingSettings
from ..records.stored_calls import EntryCall, size_in_bytes, write_calls
from ..records.survey import Survey
from ..records.tuning import GraphFile, Tuning
from ..records.user_model import UserModel
from ..runtime.specs import SERVING_FILE, WEIGHTS_FOLDER, Role, Serving, SetUp
from ..runtime.values.limits import MAX_IN_FLIGHT, MAX_REQUEST_BYTES
from ..runtime.values.messages import encode
from ..runtime.values.storage import write_json
from ..runtime.values.wire import count_rows
from ..runtime.worker.bundle import SAVED_FILE, SOURCE_FOLDER
from ..runtime.worker.usual_state import FIRST_CALL_FILE
from .bundling import bundle_runner, write_bundle
from .configs import write_config
from .layout import Arranger, TritonModel
from .step_weights import steps_without_weights

_MAX_STORED_BYTES = 32 << 20
_SHARED_MEMORY_FLOOR = 64 << 20


@dataclass(frozen=True)
class Naming:
    """The names and the version under which a build is written."""

    name: str
    version: int = 1
    part_prefix: str = ""


@dataclass(frozen=True)
class Emitted:
    """The manifest and the models that `Emitter.write` wrote."""

    manifest: Manifest
    models: tuple[ServedModel, ...]


class Emitter:
    """Writes the Triton models of one tuned model into a folder, for any serving settings.

    `scratch` is on the file system of the folders written, so that large files are linked, not copied.
    """

    def __init__(
        self, scratch: Path, model: UserModel, survey: Survey, tuning: Tuning, target: Target, is_mostly_tuned: bool
    ) -> None:
        """Writes into `scratch`, once, the bundle that each Python model's folder is filled from."""
        self._scratch = scratch
        self._has_accept, self._has_source = model.accept is not None, model.source is not None
        self._load_arguments = dict(model.load_arguments)
        self._survey = survey
        self._tuning = tuning
        self._target = target
        self._is_mostly_tuned = is_mostly_tuned
        model.pipeline.reset()
        self.bundle = write_bundle(scratch / "bundle", model)
        (scratch / "bundle" / FIRST_CALL_FILE).write_bytes(encode(survey.calls[0].request))
        self._backends = [b for b in target.every_backend if any(file.backend == b.name for file in tuning.files)]
        for backend in (backend for backend in self._backends if backend.runs_in_glue):
            bundle_runner(scratch / "bundle", backend.runner)
        self._graph_folders: dict[tuple[str, ...], Path] = {}
        has_gpu_steps = tuning.layout == Layout.ENSEMBLE and tuning.device != "cpu" and not survey.set_up
        self._steps_without_weights = steps_without_weights(model.pipeline, survey) if has_gpu_steps else set()

    def write_models(self, folder: Path, naming: Naming, settings: ServingSettings) -> list[TritonModel]:
        """Writes only what Triton reads: each model's config and version folder. Returns the models, entry first."""
        arranger = Arranger(naming.name, naming.part_prefix, self._tuning, settings, self._target)
        models = arranger.arrange(self._serving(settings), self._survey.why_not_merged)
        for model in models:
            version = folder / _version_folder(model, naming)
            if model.graph:
                _write_graph(model.graph.path, version)
            elif model.serving:
                shutil.copytree(self._scratch / "bundle", version, copy_function=link)
                on_host = model.serving.role in self._steps_without_weights
                write_json(version / SERVING_FILE, replace(model.serving, weights_on_host=on_host))
                if model.own_graphs:
                    shutil.rmtree(version / WEIGHTS_FOLDER)
                    shutil.copytree(self._weights_with_graphs(model), version / WEIGHTS_FOLDER, copy_function=link)
            else:
                version.mkdir(parents=True)
            # A warm-up request belongs to no sequence.
            calls = () if self._survey.interface.has_sequences else self._survey.calls
            write_config(version.parent, model, naming.name, calls, self._target)
        return models

    def write(self, folder: Path, naming: Naming, settings: ServingSettings, held_out: Sequence[EntryCall]) -> Emitted:
        """Writes the models, the stored calls and the manifest into `folder`, which is empty.

        `held_out` are the calls of `accuracy_gate`.
        """
        models = self.write_models(folder, naming, settings)
        entry_folder = folder / _version_folder(models[0], naming)
        write_calls(entry_folder / CALLS_FILE, _worth_storing(self._survey.calls))
        # A metric may go with labels, so part of them would be of no use.
        stores_gate = self._tuning.is_gated and self._has_source and len(_worth_storing(held_out)) == len(held_out)
        if stores_gate:
            write_calls(entry_folder / HELD_OUT_FILE, held_out)
        example = example_request(self._survey.calls, self._survey.interface)
        if example and not example.is_inline:
            (entry_folder / EXAMPLE_FILE).write_bytes(example.body)
        python_folders = tuple(_version_folder(model, naming) for model in models if model.serving)
        source_file = f"{python_folders[0]}/{SOURCE_FOLDER}/{self.bundle.source_file}"
        # The entry's warm-up data is that of its current version.
        files = sorted(p for p in folder.rglob("*") if p.is_file() and p.parent != folder / naming.name / "warmup")
        manifest = Manifest(
            name=naming.name,
            version=naming.version,
            models=tuple(model.name for model in models),
            interface=next(model.serving.interface for model in models if model.serving),
            settings=settings,
            tolerance=self._tuning.tolerance,
            triton_release=self._target.release.name,
            device=self._tuning.device,
            plans={model.name: model.graph.built_with for model in models if model.graph and model.graph.built_with},
            python_folders=python_folders,
            accept_file=source_file if self._has_accept and self._has_source else None,
            is_gated=self._tuning.is_gated,
            gate_file=source_file if stores_gate else None,
            libraries=distributions_of(list(sys.modules)),
            shared_memory_bytes=self._shared_memory(models),
            has_workers=True,
            needs={model.name: model.graph.needs for model in models if model.graph and model.graph.needs},
            checksums={str(path.relative_to(folder)): file_digest(path) for path in files},
            weights_digest=self.bundle.weights_digest,
            weights_origins=self.bundle.weights_origins,
        )
        write_json(entry_folder / MANIFEST_FILE, manifest)
        return Emitted(manifest, self._describe(models))

    def _serving(self, settings: ServingSettings) -> Serving:
        """Returns what all the Python models are told at start-up. `Arranger` adds each one's role and graphs."""
        bundle = self.bundle
        needs_threads = bool(settings.in_process) and any(backend.runs_on_torch_threads for backend in self._backends)
        has_set_up = self._survey.set_up is not None
        set_up = self._survey.set_up or SetUp()
        return Serving(
            role=Role.GLUE,
            interface=self._survey.interface,
            source_file=bundle.source_file,
            model_is_saved=bundle.model_is_saved,
            python=bundle.python,
            device=self._tuning.device,
            # Where the graphs do the work, PyTorch's idle threads would only spin on their cores.
            threads=1 if settings.uses_graphs and self._is_mostly_tuned and not needs_threads else settings.threads,
            graph_threads=settings.threads,
            modules={},
            load_arguments=self._load_arguments,
            most_in_flight=max(min(settings.slots, MAX_IN_FLIGHT), settings.slots // 2) if settings.interleaves else 1,
            slots=settings.slots,
            instances=settings.instances,
            written_objects=self._survey.written_objects,
            batch_requests=settings.batch_requests,
            set_up=replace(set_up, is_in_saved_model=False) if has_set_up and not bundle.model_is_saved else set_up,
        )

    def _weights_with_graphs(self, model: TritonModel) -> Path:
        """Returns a folder with the saved model and the graphs of a glue, which is written once."""
        if (key := tuple(model.own_graphs)) not in self._graph_folders:
            folder = self._graph_folders[key] = self._scratch / f"graphs-{len(self._graph_folders)}"
            folder.mkdir()
            shutil.copyfile(self._scratch / "bundle" / SAVED_FILE, folder / SAVED_FILE.name)  # A backend may add to it.
            for backend in self._backends:
                if paths := {n: g.in_process for n, g in model.own_graphs.items() if g.backend == backend.name}:
                    backend.write_for_glue(paths, folder, self._tuning.device)
        return self._graph_folders[key]

    def _shared_memory(self, models: Sequence[TritonModel]) -> int:
        """Estimates the bytes of shared memory that the Python models need.

        Each Python instance holds its largest batch, and a graph's tensors; twice, as regions fragment.
        """
        rows = self._survey.interface.accepted_rows
        batch = max(
            (size_in_bytes(call.request) + size_in_bytes(call.answer)) * max(rows // count_rows(call.request), 1)
            for call in self._survey.calls
            if count_rows(call.request)
        )
        batch = min(batch, 2 * MAX_REQUEST_BYTES)
        graph = sum(model.graph.largest_exchange for model in models if model.graph)
        return _SHARED_MEMORY_FLOOR + 2 * (batch + graph) * sum(model.instances for model in models if model.serving)

    def _describe(self, models: Sequence[TritonModel]) -> tuple[ServedModel, ...]:
        """Returns the report's row for each Triton model, then for each graph that the glue runs itself."""
        entry = models[0]

        def describe(name: str, source: TritonModel | GraphFile, graph: GraphFile | None) -> ServedModel:
            reads = {tensor for step in entry.steps if step.model == name for tensor in step.inputs.values()}
            fed_by = tuple(step.model for step in entry.steps if reads.intersection(step.outputs.values()))
            return ServedModel(
                name,
                source.backend,
                graph.module if graph else None,
                graph.candidate if graph else None,
                source.max_batch_size,
                source.why_not_merged,
                in_process=source is graph,
                fed_by=() if source is entry else fed_by or (entry.name,),
            )

        own = (describe(f"{WEIGHTS_FOLDER}/{name}", file, file) for name, file in entry.own_graphs.items())
        return (*(describe(model.name, model, model.graph) for model in models), *own)


def _write_graph(graph: Path, version: Path) -> None:
    if is_stored(graph):
        save_alone(graph, version)
        return
    # ONNX's loaders refuse external weights that have another link.
    is_single_file = len(list(graph.parent.iterdir())) == 1
    shutil.copytree(graph.parent, version, copy_function=link if is_single_file else shutil.copy)


def link(source: str, target: str) -> None:
    """Makes a hard link to a large file, or a copy where that fails.

    Small files are copied, so that editing one does not change its twin.
    """
    try:
        (os.link if Path(source).stat().st_size > 1 << 20 else shutil.copyfile)(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _version_folder(model: TritonModel, naming: Naming) -> str:
    return f"{model.name}/{naming.version if model.name == naming.name else PART_VERSION}"


def _worth_storing(calls: Sequence[EntryCall]) -> list[EntryCall]:
    stored: list[EntryCall] = []
    total = 0
    for call in calls:
        size = size_in_bytes(call.request) + size_in_bytes(call.answer)
        if not stored or total + size <= _MAX_STORED_BYTES:
            stored.append(call)
            total += size
    return stored
