"""Which backends and precisions compete on this machine."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import BadInputError, MissingError
from ..host.devices import device_choices, gpu_count
from ..records.options import PYTORCH, Layout, TuneOptions, require_known
from ..records.releases import Release, find_release
from ..records.tuning import GraphFile
from .base import Backend
from .conversion import Conversion
from .precisions import FULL_PRECISION, PRECISIONS, TF32


@dataclass(frozen=True)
class Candidate:
    """One way to run a module: a backend, in a precision."""

    backend: Backend
    precision: str
    conversion: Conversion | None = None
    """None: the graph as it was exported."""

    @property
    def name(self) -> str:
        """The name in reports, such as `onnxruntime fp16`."""
        return f"{self.backend.name} {self.conversion.name if self.conversion else self.precision}"

    @property
    def mixes_rows(self) -> bool:
        """Whether one row's answer depends on the other rows of the call."""
        return self.conversion is not None and self.conversion.mixes_rows

    @property
    def loses_precision(self) -> bool:
        """Whether it converts the graph to a lower precision."""
        return self.conversion is not None and self.precision != FULL_PRECISION

    @property
    def exact(self) -> "Candidate":
        """The same backend in full precision."""
        return Candidate(self.backend, FULL_PRECISION)

    @property
    def gentler(self) -> "Candidate | None":
        """The candidate to try if this one is too inaccurate."""
        conversion = self.conversion and self.conversion.gentler
        return replace(self, conversion=conversion) if conversion else None


@dataclass(frozen=True)
class Target:
    """Where the graphs will run."""

    device: str
    release: Release
    backends: tuple[Backend, ...]
    precisions: tuple[str, ...]
    races_pytorch: bool
    notes: tuple[str, ...]
    reserves: tuple[Backend, ...] = ()
    """For the modules that `backends` leave in PyTorch."""
    keeps_graphs_beside_modules: bool = False
    """Nothing asks for Triton models of their own, so a backend need not make files that stand alone."""

    @property
    def every_backend(self) -> tuple[Backend, ...]:
        """The usual backends, then the reserves."""
        return (*self.backends, *self.reserves)

    def backend(self, name: str) -> Backend:
        """Finds one of the backends by its name."""
        return next(backend for backend in self.every_backend if backend.name == name)

    def has_triton_model(self, file: GraphFile) -> bool:
        """Tells whether a graph can be a Triton model of its own."""
        return self.backend(file.backend).has_triton_model(self.release) and not file.why_only_in_glue

    def may_run_in_glue(self, file: GraphFile, options: TuneOptions) -> bool:
        """Tells whether a graph may run in the glue's process. Backends named without PyTorch ask for Triton models."""
        return self.backend(file.backend).runs_in_glue and (options.allows_pytorch or not self.has_triton_model(file))

    def prefers_a_glue(self, file: GraphFile) -> bool:
        """Tells whether a graph is better served by a glue, which can fall back on a machine of another kind."""
        backend = self.backend(file.backend)
        return file.needs is not None and backend.runs_in_glue and not backend.gains_from_ensemble

    def candidates(self, own_precision: str) -> list[Candidate]:
        """Lists the ways to run a module, the more exact first: a later one has to be clearly faster."""
        found = [Candidate(backend, own_precision) for backend in self.backends]
        if own_precision != FULL_PRECISION:
            return found
        for precision in self.precisions:
            for backend in self.backends:
                conversions = backend.conversions(precision, self.device, self.release)
                found += [Candidate(backend, precision, conversion) for conversion in conversions]
        return found


def choose_target(options: TuneOptions, table: Sequence[Backend], model_device: str | None = None) -> Target:
    """Chooses the device, and the backends that can run on it. `model_device` is None until the model is loaded."""
    require_known(options.backends, [PYTORCH, *(backend.name for backend in table)])
    require_known(options.precisions, PRECISIONS)
    *preferred, last = device_choices(options.device, model_device)
    for device in preferred:
        with contextlib.suppress(MissingError):  # Such as TensorRT on the CPU.
            return _target_on(device, options, table)
    return _target_on(last, options, table)


def _target_on(device: str, options: TuneOptions, table: Sequence[Backend]) -> Target:
    """Chooses the backends and precisions for one device. Raises `MissingError` if one that was named cannot run."""
    backends, notes = [], []
    for backend in table:
        if backend.name not in options.backends and (options.backends or backend.only_when_named):
            continue
        if not (reason := backend.why_unavailable(device)):
            backends.append(backend)
        elif options.backends:
            raise MissingError(f"{backend.title} cannot run on device {device}: {reason}.")
        else:
            notes.append(f"{backend.title} was not tried: {reason}.")
    if not backends and not options.backends:
        raise MissingError(" ".join([*notes, "Install one of them, or use --device cpu."]))
    if options.device == "auto" and device == "cpu" and gpu_count():
        notes.append('The model is on the CPU, so its graphs are too. To use the GPU, move it there with .to("cuda").')
    release = find_release(options.triton_release)
    if options.layout == Layout.ENSEMBLE:
        glue_only = [backend for backend in backends if not backend.has_triton_model(release)]
        notes += [f"{b.title} was not tried: on Triton {release.name} it runs only in a glue." for b in glue_only]
        backends = [backend for backend in backends if backend not in glue_only]
        if not backends:
            raise BadInputError(f"On Triton {release.name} these graphs run only in a glue. Use --layout auto or glue.")
    usual = [name for name, precision in PRECISIONS.items() if precision.is_default_on_gpu and device != "cpu"]
    precisions = tuple(name for name in PRECISIONS if name in (FULL_PRECISION, *(options.precisions or usual)))
    races_pytorch = not options.backends or PYTORCH in options.backends
    if TF32 in precisions and not any(backend.conversions(TF32, device, release) for backend in backends):
        raise MissingError(f"--precision {TF32} needs TensorRT on a GPU.")
    usual_backends = tuple(b for b in backends if options.backends or not b.is_reserve) or tuple(backends)
    reserves = tuple(backend for backend in backends if backend not in usual_backends)
    beside_modules = options.allows_pytorch
    return Target(device, release, usual_backends, precisions, races_pytorch, tuple(notes), reserves, beside_modules)
