"""What a backend declares. Its class imports nothing heavy, as `--help` lists it."""

import abc
import enum
import pkgutil
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..host.libraries import library_versions
from ..host.machine import usable_cores
from ..records.releases import Release
from ..runtime.specs import Needs, Port, Shape
from .conversion import Conversion
from .native_rules import NativeRules
from .precisions import PRECISIONS

if TYPE_CHECKING:
    from ..runtime.graphs.guard import Runner, Tensors

Shapes = dict[str, Shape]

READS_LENT_WEIGHTS = "it reads the module's own weights"
"""A reason why a graph runs only in the glue's process."""

_LARGE_GRAPH_BYTES = 512 << 20


class SourceFormat(enum.Enum):
    """The file that a backend compiles."""

    PROGRAM = "a saved torch.export program"
    ONNX = "ONNX"


@dataclass(frozen=True)
class Job:
    """One graph to compile."""

    source: Path
    inputs: Sequence[str]
    outputs: Sequence[str]
    """The names of the source's inputs and outputs, in its own order."""
    folder: Path
    """For the result. The compiled file's own folder must hold nothing else, as it is copied whole."""
    store: Path
    """The store of ONNX graphs that all jobs of a build share. The result may lie there instead."""
    device: str
    conversion: Conversion | None
    feeds: Sequence[Path]
    """Recorded inputs as `.npz` files, the smallest first."""
    shapes: Sequence[tuple[Shapes, int]]
    """The input shapes of every recorded call, and how common each is."""
    may_be_long: bool = False
    """It takes sequences that are long enough for the memory of attention to matter."""
    cache_outputs: Sequence[str] = ()
    """The outputs that go into a library's cache, and so may be views."""
    runs_beside_module: bool = False
    """The graph will run only in the process that holds its module, and so may read that module's weights."""
    may_be_ensemble_step: bool = False
    """There it would be its module's only graph, and the only holder of the weights."""
    source_bytes: int = 0
    """With its weights."""

    @property
    def is_large(self) -> bool:
        """The graph is so large that the graphs of its module should not each have a copy of the weights."""
        return self.source_bytes > _LARGE_GRAPH_BYTES

    @property
    def takes_weights_as_inputs(self) -> bool:
        """Whether the ONNX graph reads the module's weights as inputs, instead of holding a copy.

        It does in a glue on a GPU, for a large module or for a decoder, which has several graphs. Any other graph keeps
        its own weights, which a compiler may then fuse and lay out as it likes.
        """
        is_in_glue = self.runs_beside_module and not self.may_be_ensemble_step
        return self.device != "cpu" and is_in_glue and (bool(self.cache_outputs) or self.is_large)

    def trial_feed(self, inputs: Sequence[Port]) -> "Tensors":
        """Reads the smallest recorded call, as tensors for these inputs."""
        import numpy as np
        import torch

        with np.load(self.feeds[0]) as arrays:
            return {port.name: torch.from_numpy(arrays[port.name]).to(getattr(torch, port.dtype)) for port in inputs}


@dataclass(frozen=True)
class Compiled:
    """The result of a job. `records.tuning.GraphFile` describes the fields."""

    path: Path
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    profiles: int = 0
    cuda_graphs: bool = False
    built_with: dict[str, str] | None = None
    needs: Needs | None = None
    why_only_in_glue: str | None = None
    shared: Path | None = None
    conditions: tuple[str, ...] = ()
    """What the compiler assumed beyond the trace, as Python expressions over `shape[input's name][axis]`."""


class Backend(abc.ABC):
    """A way to run graphs. Only `compile` has no default."""

    name: str
    """For `--backend`, and as `backend` in a Triton config."""
    title: str
    source: SourceFormat
    file_name: str
    """Of the compiled file, as Triton looks for it."""
    runner: str
    """As `module:name`, a class made from a path, a device and a number of threads, that has `inputs` and `outputs`
    and maps named tensors to named tensors. Its file is copied into repositories, so it imports only `runtime`."""
    embedded_model: str | None = None
    """The module whose `TritonPythonModel` stands in for the native backend on the embedded server. Without one, a
    general model calls the runner."""
    runs_in_glue = False
    """Its runner may serve in the glue's own process."""
    gains_from_ensemble = False
    """An ensemble suits its graphs, although they load only on some machines, where a glue could pass over them."""
    runs_on_torch_threads = False
    served_graph = "aitune_triton.backends.served_runner:ServedRunner"
    """As `module:name`, the class that answers arrays for one of its Triton models on the embedded server."""
    is_reserve = False
    """Unless it is asked for, it is tried only on what the others leave in PyTorch."""
    only_when_named = False
    """A default build does not try it, even if it is installed."""
    platform: tuple[str, str] | None = None
    """The `backend` and `platform` of a config, where the native backend does not have this one's name."""
    has_size_profiles = False
    """A compiled graph takes only the sizes that its job listed, and holds memory for the largest."""
    distributions: tuple[str, ...] = ()
    """Those that can provide it. A report lists their versions."""
    rules = NativeRules()

    @abc.abstractmethod
    def compile(self, job: Job) -> Compiled:
        """Compiles one graph. It runs in a child process, and should end with one trial call."""

    def why_unavailable(self, device: str) -> str | None:
        """Says what this machine lacks to compile and run graphs on that device, or returns None."""
        return None

    def why_cannot_run(self, device: str) -> str | None:
        """Says what this machine lacks to run graphs that are compiled already, or returns None."""
        return self.why_unavailable(device)

    def conversions(self, precision: str, device: str, release: Release) -> Sequence[Conversion]:
        """Returns the ways from full precision to `precision` that compete."""
        known = PRECISIONS[precision].conversions if self.source is SourceFormat.ONNX else ()
        return [conversion for conversion in known if conversion.fits(self.name, device, release.name)]

    def open_runner(self, path: Path, device: str) -> "Runner":
        """Opens a compiled file, with PyTorch's number of threads. A backend's own default ignores a CPU quota."""
        import torch

        runner: Runner = pkgutil.resolve_name(self.runner)(path, device, min(torch.get_num_threads(), usable_cores()))
        return runner

    def has_triton_model(self, release: Release) -> bool:
        """Tells whether that release can serve its graphs. Otherwise they run only in the glue's process."""
        return True

    def config_names(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> dict[str, str]:
        """Returns the names by which the native backend knows the ports, where they are not ours."""
        return {}

    def config_parameters(self, threads: int) -> dict[str, str]:
        """Returns the `parameters` of a config."""
        return {}

    def cuda_options(self) -> dict[str, str]:
        """Returns the parameters of the `cuda` accelerator of a config."""
        return {}

    def early_advice(self, device: str, release: Release) -> Iterable[str]:
        """Says what the user should know of this installation before waiting for a build."""
        return ()

    def release_problems(self, path: Path, release: Release) -> Iterable[str]:
        """Says why that release of Triton would not load a compiled file."""
        return ()

    def why_release_differs(self, path: Path, release: Release) -> str | None:
        """Says why that release's native backend would answer otherwise than a compiled file was proven to."""
        return None

    def release_notes(self, built_with: Mapping[str, str], release: Release) -> Iterable[str]:
        """Says what the user must know of a file that is tied to the machine that built it."""
        return ()

    def host_problems(self, model: str, built_with: Mapping[str, str], device: str, is_native: bool) -> Iterable[str]:
        """Says why a file that is tied to another machine will not load on this one."""
        return ()

    def write_for_glue(self, graphs: Mapping[str, Path], folder: Path, device: str) -> None:
        """Writes each graph into `folder`, under its key. The saved PyTorch model is there already."""
        for file_name, path in graphs.items():
            shutil.copyfile(path, folder / file_name)
        copy_lent_weights(graphs.values(), folder)


def copy_lent_weights(graphs: Iterable[Path], folder: Path) -> None:
    """Copies the weights that lie beside graphs which hold none. They are named by content, so each comes once."""
    from ..runtime.graphs.lent_weights import LENT_WEIGHTS_FOLDER

    files = {file.name: file for path in graphs for file in path.with_name(LENT_WEIGHTS_FOLDER).glob("*")}
    for name, file in files.items():
        (folder / LENT_WEIGHTS_FOLDER).mkdir(exist_ok=True)
        shutil.copyfile(file, folder / LENT_WEIGHTS_FOLDER / name)


def embedded_model_source(backend: Backend) -> str:
    """Returns the `model.py` that stands in for a native backend on the embedded server."""
    if backend.embedded_model:
        return f"from {backend.embedded_model} import TritonPythonModel\n"
    cls = type(backend)
    return (
        f"from {__package__}.embedded_model import model_class_for\n"
        f"from {cls.__module__} import {cls.__name__}\n\n"
        f"TritonPythonModel = model_class_for({cls.__name__}())\n"
    )


def versions_with(backends: Iterable[Backend]) -> dict[str, str]:
    """Returns the versions of Python, of our own libraries, and of what these backends need."""
    return library_versions(name for backend in backends for name in backend.distributions)
