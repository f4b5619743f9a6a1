"""`wrap`: modules that record their calls while the user's own code runs."""

import logging
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..capture.loading.model_file import put_in_eval_mode
from ..capture.recording.recorder import Recorder
from ..errors import BadInputError
from ..records.inspection import ModuleInfo
from ..records.options import Strategy, require_known
from ..runtime.graphs.stand_in import ForwardStandIn
from ..runtime.values.calls import rebuild_call
from ..runtime.values.class_names import ClassTable
from ..runtime.values.discovery import find_modules
from ..tuning.sizes import size_ranges

logger = logging.getLogger(__name__)

T = TypeVar("T")
Choice = ModuleInfo | torch.nn.Module | str
_ORDINARY_CALLS = 8


@dataclass(frozen=True)
class TensorSpec:
    """One tensor among a module's arguments, with the sizes that it was seen at."""

    name: str
    dtype: str
    min_shape: tuple[int, ...]
    max_shape: tuple[int, ...]


@dataclass(frozen=True)
class GraphSpec:
    """Calls that differ only in sizes and numbers."""

    inputs: tuple[TensorSpec, ...]
    sample_count: int


class RecordingModule(ForwardStandIn):
    """Stands in for the `forward` of a wrapped module. Get it with `RecordingModule.of(module)`."""

    def __init__(self, module: torch.nn.Module, path: str, strategy: str | None) -> None:
        super().__init__(module)
        self.path = path
        self.strategy = strategy
        self._classes = ClassTable()
        self._folder = Path(tempfile.mkdtemp(prefix="aitune-recording-"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._recorder = Recorder(module, path, self._classes, self._folder, seeded=False)

    @staticmethod
    def of(module: torch.nn.Module | ModuleInfo) -> "RecordingModule":
        """Returns the recording of a wrapped module."""
        forward = (module.module if isinstance(module, ModuleInfo) else module).forward
        if not isinstance(forward, RecordingModule):
            raise BadInputError("That module is not recording. Give it to wrap() first.")
        return forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            result = self._recorder(*args, **kwargs)
        self._recorder.forget_ordinary_calls(keep=_ORDINARY_CALLS)
        self._recorder.end_request()
        return result

    @property
    def graph_specs(self) -> list[GraphSpec]:
        """The groups of recorded calls, each of which could become one graph."""
        specs = []
        for group in self._recorder.recording().groups:
            ranges = size_ranges([call.shapes for call in group.calls])
            inputs = tuple(
                TensorSpec(name, dtype, tuple(low for low, _ in axes), tuple(high for _, high in axes))
                for name, (dtype, _, _), axes in zip(group.tensor_names, group.signature[1], ranges, strict=True)
            )
            specs.append(GraphSpec(inputs, len(group.calls)))
        return specs

    def samples(self, graph: GraphSpec | int = 0) -> list[dict[str, Any]]:
        """Returns the kept calls of one of `graph_specs`, as arguments by name: the first few, and the extremes."""
        group = self._recorder.recording().groups[graph if isinstance(graph, int) else self.graph_specs.index(graph)]
        return [rebuild_call(group.signature, call.tensors(), call.numbers, self._classes) for call in group.calls]

    @property
    def has_enough_samples(self) -> bool:
        """Whether each graph has a call to export from, and another to check the export on."""
        return min((spec.sample_count for spec in self.graph_specs), default=0) >= 2


def wrap(obj: T, modules: Iterable[Choice], strategy: str | Mapping[str, str] | None = None) -> T:
    """Make these modules of `obj` record their calls, put it in eval mode, and return it.

    A module is a `ModuleInfo`, the module itself, or its path. `strategy` is one for all, or a dict by path.
    Wrapped and tuned modules are for inference: no gradient passes through them.
    """
    found = find_modules(obj)
    paths = {id(item.module): path for path, item in found.items()}
    chosen: dict[str, None] = {}
    for choice in modules:
        module = choice.module if isinstance(choice, ModuleInfo) else choice
        path = module if isinstance(module, str) else paths.get(id(module))
        if path is None or path not in found:
            name = repr(module) if isinstance(module, str) else f"that {type(module).__name__}"
            raise BadInputError(f"The object does not hold {name}. Its first modules are {list(found)[:8]}.")
        chosen[path] = None
    strategies = dict(strategy) if isinstance(strategy, Mapping) else dict.fromkeys(chosen, strategy)
    for path, given in strategies.items():
        require_known([given] if given else [], list(Strategy))
        if path not in chosen:
            raise BadInputError(f"A strategy is given for {path!r}, which is not among the modules.")
    for note in put_in_eval_mode(obj):
        logger.warning(note)
    for path in chosen:
        if isinstance(earlier := found[path].module.forward, ForwardStandIn):
            earlier.remove()
        RecordingModule(found[path].module, path, strategies.get(path)).install()
    return obj
