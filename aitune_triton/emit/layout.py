"""Plans the Triton models of a repository."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ..results.capture import Survey
from ..results.tuning import GraphFile, TunedGraph, Tuning
from ..runtime.dtypes import DTYPES
from ..runtime.gate import IN_RANGE
from ..runtime.specs import ROWS, GraphModel, Interface, Port, Serving
from ..runtime.wire import wire_shape


@dataclass(frozen=True)
class ConfigTensor:
    name: str
    data_type: str
    dims: tuple[int, ...]
    drops_axis: bool = False
    optional: bool = False


@dataclass(frozen=True)
class Step:
    model: str
    inputs: dict[str, str]
    outputs: dict[str, str]


@dataclass(frozen=True)
class ModelPlan:
    name: str
    backend: str
    max_batch_size: int
    inputs: tuple[ConfigTensor, ...]
    outputs: tuple[ConfigTensor, ...]
    why_not_merged: str | None
    instances: int = 1
    gpu: int | None = None
    parameters: dict[str, str] = field(default_factory=dict)
    steps: tuple[Step, ...] = ()
    graph: GraphFile | None = None
    serving: Serving | None = None

    @property
    def merges(self) -> bool:
        return self.why_not_merged is None and self.backend != "ensemble"


def plan_models(name: str, survey: Survey, tuning: Tuning, serving: Serving) -> list[ModelPlan]:
    """The entry first. `serving` holds what all the Python models have in common."""
    planner = _Planner(name, tuning)
    if tuning.layout == "ensemble":
        return planner.ensemble(tuning.modules[0].graphs[0], serving)
    mixing = next((module.candidate for module in tuning.modules if module.mixes_rows), None)
    reason = survey.why_not_merged or (mixing and f"{mixing} makes each row depend on the others")
    return planner.glue(replace(serving, interface=replace(serving.interface, merges=reason is None)), reason)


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


def _entry_tensors(ports: Sequence[Port], interface: Interface, batches: bool) -> tuple[ConfigTensor, ...]:
    """As clients send them, for a model that may itself not batch."""
    return _tensors(
        (replace(port, shape=wire_shape(port.shape, interface.max_batch_size > 0)) for port in ports), batches
    )


class _Planner:
    def __init__(self, name: str, tuning: Tuning) -> None:
        self._name = name
        self._tuning = tuning
        self._taken = {"preprocess", "postprocess"}

    def glue(self, serving: Serving, why_not_merged: str | None) -> list[ModelPlan]:
        parts, modules = [], {}
        for module in self._tuning.modules:
            graphs = []
            for graph in module.graphs:
                (file,) = graph.files
                parts.append(self._graph_model(file))
                graphs.append(
                    GraphModel(parts[-1].name, graph.contract, file.inputs, file.outputs, file.max_batch_size)
                )
            modules[module.path] = tuple(graphs)
        entry = self._entry("python", serving.interface, why_not_merged)
        return [replace(entry, serving=replace(serving, role="glue", modules=modules)), *parts]

    def ensemble(self, graph: TunedGraph, serving: Serving) -> list[ModelPlan]:
        interface, first = serving.interface, graph.files[0]
        # The steps batch all or none: Triton cannot pass a rank-1 tensor between the two kinds.
        max_rows = interface.max_batch_size if first.max_batch_size >= interface.max_batch_size else 0
        reason = None if max_rows else first.why_not_merged or "the entry has no batch axis"
        files = [replace(file, max_batch_size=max_rows, why_not_merged=reason) for file in graph.files]
        made = {port.name: port for file in files for port in file.outputs}
        read = {port.name: port for file in files for port in file.inputs}
        final = [name for name, _, _ in graph.contract.outcome.outputs] + [IN_RANGE] * (IN_RANGE in made)
        given = tuple(port for name, port in read.items() if name not in made)
        middle = GraphModel(self._name, graph.contract, given, tuple(made[name] for name in final), max_rows)
        batches = max_rows > 0
        first_step = ModelPlan(
            f"{self._name}__preprocess",
            "python",
            max_rows,
            _entry_tensors(interface.inputs, interface, batches),
            _tensors((*middle.inputs, ROWS), batches),
            reason,
            serving=replace(serving, role="preprocess", middle=middle),
        )
        last_step = ModelPlan(
            f"{self._name}__postprocess",
            "python",
            max_rows,
            _tensors((*middle.outputs, ROWS), batches),
            _entry_tensors(interface.outputs, interface, batches),
            reason,
            parameters={} if self._tuning.device == "cpu" else {"FORCE_CPU_ONLY_INPUT_TENSORS": "no"},
            serving=replace(serving, role="postprocess", middle=middle),
        )
        parts = [first_step, *map(self._graph_model, files), last_step]
        inner = {*read, *final, ROWS.name}

        def wiring(tensors: Sequence[ConfigTensor], is_outer: bool) -> dict[str, str]:
            return {
                t.name: t.name if is_outer else f"{self._name}__{t.name}"
                for t in tensors
                if is_outer or t.name in inner
            }

        steps = tuple(Step(p.name, wiring(p.inputs, p is first_step), wiring(p.outputs, p is last_step)) for p in parts)
        return [replace(self._entry("ensemble", interface, reason), steps=steps), *parts]

    def _entry(self, backend: str, interface: Interface, why_not_merged: str | None) -> ModelPlan:
        inputs, outputs = (
            _tensors(ports, interface.max_batch_size > 0) for ports in (interface.inputs, interface.outputs)
        )
        return ModelPlan(self._name, backend, interface.max_batch_size, inputs, outputs, why_not_merged)

    def _graph_model(self, file: GraphFile) -> ModelPlan:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", file.module).strip("_")[:100] or "model"
        part = next(name for n in range(1, 10**6) if (name := stem if n == 1 else f"{stem}_{n}") not in self._taken)
        self._taken.add(part)
        inputs, outputs = (
            _tensors(ports, file.max_batch_size > 0, for_graph=True) for ports in (file.inputs, file.outputs)
        )
        gpu = None if self._tuning.device == "cpu" else int(self._tuning.device.partition(":")[2])
        name = f"{self._name}__{part}"
        return ModelPlan(
            name, file.backend, file.max_batch_size, inputs, outputs, file.why_not_merged, gpu=gpu, graph=file
        )
