"""Works out the Triton models of a repository."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ..backends.native_rules import renamed
from ..backends.target import Target
from ..records.options import Layout
from ..records.settings import ServingSettings
from ..records.tuning import GraphFile, TunedGraph, TunedModule, Tuning
from ..runtime.graphs.guard import CHECKS_HOLD
from ..runtime.specs import (
    ANSWERED,
    MAX_QUEUE_PARAMETER,
    ROWS,
    TICKET,
    TIME_LIMIT_PARAMETER,
    WEIGHTS_FOLDER,
    Field,
    GraphModel,
    Interface,
    Port,
    Role,
    ServedGraph,
    Serving,
)
from ..runtime.values.device_names import gpu_index
from ..runtime.values.dtypes import DTYPES
from ..runtime.values.limits import MAX_SEQUENCES, SEQUENCE_IDLE_SECONDS
from ..runtime.values.wire import input_shape, wire_shape
from .signature import signature_parameters


@dataclass(frozen=True)
class ConfigTensor:
    """An input or output, as a config lists it."""

    name: str
    data_type: str
    dims: tuple[int, ...]
    drops_axis: bool = False
    optional: bool = False


@dataclass(frozen=True)
class EnsembleStep:
    """A step of an ensemble. `inputs` and `outputs` map the model's name for each tensor to the ensemble's."""

    model: str
    inputs: dict[str, str]
    outputs: dict[str, str]


@dataclass(frozen=True)
class TritonModel:
    """All that one `config.pbtxt` and its version folder are made from."""

    name: str
    backend: str
    max_batch_size: int
    inputs: tuple[ConfigTensor, ...]
    outputs: tuple[ConfigTensor, ...]
    why_not_merged: str | None
    instances: int = 1
    queue_delay_us: int = 0
    most_merged: int = 0
    gpu: int | None = None
    parameters: dict[str, str] = field(default_factory=dict)
    steps: tuple[EnsembleStep, ...] = ()
    graph: GraphFile | None = None
    serving: Serving | None = None
    own_graphs: dict[str, GraphFile] = field(default_factory=dict)
    """The graphs that a glue runs itself, by file name."""
    config_names: dict[str, str] = field(default_factory=dict)
    """Of a graph: the ports that its config lists under another name."""

    @property
    def sequence_limits(self) -> tuple[int, int] | None:
        """The sequences that Triton lets through at once, and the microseconds after which it forgets a silent one.

        It lets through more than we keep: past its own number a request would wait, where ours gives a clear refusal.
        """
        if not (self.serving and self.serving.interface.has_sequences):
            return None
        return 4 * MAX_SEQUENCES, SEQUENCE_IDLE_SECONDS * 1_000_000

    @property
    def merges(self) -> bool:
        return self.why_not_merged is None and self.backend != "ensemble"


def _tensors(ports: Iterable[Port], batches: bool, for_graph: bool = False) -> tuple[ConfigTensor, ...]:
    return tuple(
        ConfigTensor(
            port.name,
            DTYPES[port.dtype].config,
            wire_shape(port.shape, batches)[batches:],
            drops_axis=for_graph and batches and len(port.shape) == 1,
            optional=port.optional,
        )
        for port in ports
    )


def _entry_outputs(interface: Interface, batches: bool) -> tuple[ConfigTensor, ...]:
    """Returns the entry's outputs in the shapes that clients get, for a model that may itself not batch."""
    has_rows = interface.max_batch_size > 0
    return _tensors((replace(port, shape=wire_shape(port.shape, has_rows)) for port in interface.outputs), batches)


def _entry_inputs(interface: Interface, batches: bool) -> tuple[ConfigTensor, ...]:
    def as_sent(field: Field) -> Port:
        may_be_a_parameter = interface.takes_values_once and not field.shape
        return replace(field, shape=input_shape(field, interface), optional=field.optional or may_be_a_parameter)

    return _tensors(map(as_sent, interface.inputs), batches)


def _as_called(model: TritonModel, max_rows: int) -> GraphModel:
    file = model.graph
    assert file is not None
    return GraphModel(
        model.name, file.inputs, file.outputs, max_rows, needs=file.needs, config_names=model.config_names
    )


class Arranger:
    """Lays out the models of one entry, for one set of settings."""

    def __init__(self, name: str, part_prefix: str, tuning: Tuning, settings: ServingSettings, target: Target) -> None:
        self._target = target
        self._name = name
        self._prefix = f"{name}__{part_prefix}"
        self._tuning = tuning
        self._settings = settings
        self._taken = {"preprocess", "postprocess"}

    def arrange(self, serving: Serving, why_not_merged: str | None) -> list[TritonModel]:
        """Returns the Triton models, the entry first. `serving` holds what all the Python models have in common."""
        if self._settings.layout == Layout.ENSEMBLE:
            models = self._ensemble(self._tuning.modules[0].graphs[0], serving)
        else:
            models = self._glue(self._tuning.modules if self._settings.uses_graphs else (), serving, why_not_merged)
        return list(map(self._with_settings, models))

    def _with_settings(self, model: TritonModel) -> TritonModel:
        limit = {TIME_LIMIT_PARAMETER: f"{self._settings.time_limit:g}"} if model.serving else {}
        if model.serving and self._settings.max_queue is not None:
            limit[MAX_QUEUE_PARAMETER] = str(self._settings.max_queue)
        return replace(model, instances=self._settings.instances, parameters=model.parameters | limit)

    def _glue(self, modules: Sequence[TunedModule], serving: Serving, why_not_merged: str | None) -> list[TritonModel]:
        """Returns the models of a glue: the Python entry, then one for each graph that it does not run itself."""
        parts: list[TritonModel] = []
        own_graphs: dict[str, GraphFile] = {}

        def place(file: GraphFile, module: TunedModule) -> GraphModel:
            own_model, backend = self._graph_model(file), self._target.backend(file.backend)
            model = _as_called(own_model, file.max_batch_size)
            is_asked_in = module.path in self._settings.in_process and backend.runs_in_glue
            if not is_asked_in and self._target.has_triton_model(file):
                parts.append(own_model)
                return model
            name = own_model.name.removeprefix(self._prefix)
            own_graphs[name + file.path.suffix] = file
            return replace(model, name=name, file=f"{WEIGHTS_FOLDER}/{name}{file.path.suffix}", runner=backend.runner)

        def served(graph: TunedGraph, module: TunedModule) -> ServedGraph:
            steps = tuple(place(file, module) for file in graph.files)
            return ServedGraph(graph.contract, steps, graph.joining, graph.chunking, graph.lookahead)

        serving = replace(
            serving,
            modules={module.path: tuple(served(graph, module) for graph in module.graphs) for module in modules},
            adapters={m.path: self._tuning.adapters[m.path] for m in modules if m.path in self._tuning.adapters},
        )
        entry = self._entry("python", serving.interface, why_not_merged)
        return [replace(entry, serving=serving, own_graphs=own_graphs), *parts]

    def _ensemble(self, graph: TunedGraph, serving: Serving) -> list[TritonModel]:
        """Returns an ensemble's models: the entry, `preprocess`, one for each piece of `graph`, and `postprocess`."""
        interface, first = serving.interface, graph.files[0]
        # The steps batch all or none: Triton cannot pass a rank-1 tensor between the two kinds.
        max_rows = interface.max_batch_size if first.max_batch_size >= interface.max_batch_size else 0
        reason = None if max_rows else first.why_not_merged or "the entry has no batch axis"
        if any(file.profiles for file in graph.files):  # Triton holds such a graph's config to its profiles.
            interface = replace(interface, most_rows=0)
        accepted = interface.accepted_rows if max_rows else 0
        files = [replace(file, max_batch_size=accepted, why_not_merged=reason) for file in graph.files]
        graphs = [self._queued(self._graph_model(file), max_rows) for file in files]
        made = {port.name: port for file in files for port in file.outputs}
        read = {port.name: port for file in files for port in file.inputs}
        final = [name for name, _, _ in graph.contract.outcome.outputs] + [CHECKS_HOLD] * (CHECKS_HOLD in made)
        given = tuple(port for name, port in read.items() if name not in made)
        middle = GraphModel(self._name, given, tuple(made[name] for name in final), max_rows)
        each = tuple(_as_called(model, max_rows) for model in graphs)
        serving = replace(
            serving, interface=interface, middle=ServedGraph(graph.contract, (middle,)), middle_steps=each
        )
        batches = max_rows > 0
        first_step = TritonModel(
            f"{self._prefix}preprocess",
            "python",
            accepted,
            _entry_inputs(interface, batches),
            _tensors((*middle.inputs, ROWS, ANSWERED, TICKET), batches),
            reason,
            serving=replace(serving, role=Role.PREPROCESS),
        )
        last_step = TritonModel(
            f"{self._prefix}postprocess",
            "python",
            accepted,
            _tensors((*middle.outputs, ROWS, ANSWERED, TICKET), batches),
            _entry_outputs(interface, batches),
            reason,
            serving=replace(serving, role=Role.POSTPROCESS, most_in_flight=1),
        )
        parts = [first_step, *graphs, last_step]
        inner = {*read, *final, ROWS.name, ANSWERED.name, TICKET.name}

        def wiring(part: TritonModel, tensors: Sequence[ConfigTensor], is_outer: bool) -> dict[str, str]:
            ours = {listed: name for name, listed in part.config_names.items()}
            names = {tensor.name: ours.get(tensor.name, tensor.name) for tensor in tensors}
            return names if is_outer else {key: f"{self._name}__{name}" for key, name in names.items() if name in inner}

        steps = tuple(
            EnsembleStep(p.name, wiring(p, p.inputs, p is first_step), wiring(p, p.outputs, p is last_step))
            for p in parts
        )
        return [replace(self._entry("ensemble", interface, reason), steps=steps), *parts]

    def _queued(self, model: TritonModel, tuned_rows: int) -> TritonModel:
        """Returns a graph's model with its queue delay, and a preferred batch size of at most `tuned_rows`.

        Triton stops merging at the preferred size, however many rows one request may have.
        """
        most_merged = min(self._settings.most_merged or tuned_rows, tuned_rows)
        return replace(model, queue_delay_us=self._settings.queue_delay_us, most_merged=most_merged)

    def _entry(self, backend: str, interface: Interface, why_not_merged: str | None) -> TritonModel:
        batches = interface.max_batch_size > 0
        inputs, outputs = _entry_inputs(interface, batches), _entry_outputs(interface, batches)
        entry = TritonModel(self._name, backend, interface.accepted_rows, inputs, outputs, why_not_merged)
        return replace(entry, parameters=signature_parameters(interface))

    def _graph_model(self, file: GraphFile) -> TritonModel:
        """Returns the Triton model for a graph file, named after its module and numbered if that name is taken."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", file.module).strip("_")[:100] or "model"
        part = next(name for n in range(1, 10**6) if (name := stem if n == 1 else f"{stem}_{n}") not in self._taken)
        self._taken.add(part)
        backend = self._target.backend(file.backend)
        names = backend.config_names(file.inputs, file.outputs)
        inputs, outputs = (
            _tensors(renamed(ports, names), file.max_batch_size > 0, for_graph=True)
            for ports in (file.inputs, file.outputs)
        )
        return TritonModel(
            f"{self._prefix}{part}",
            file.backend,
            file.max_batch_size,
            inputs,
            outputs,
            file.why_not_merged,
            gpu=gpu_index(self._tuning.device),
            parameters=backend.config_parameters(self._settings.threads),
            graph=file,
            config_names=names,
        )
