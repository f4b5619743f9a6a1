"""Which backends and precisions compete on this machine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import BadInputError, MissingError
from ..host.devices import choose_device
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
        return f"{self.backend.name} {self.conversion.name if self.conversion else self.precision}"

    @property
    def mixes_rows(self) -> bool:
        return self.conversion is not None and self.conversion.mixes_rows

    @property
    def loses_precision(self) -> bool:
        return self.conversion is not None and self.precision != FULL_PRECISION

    @property
    def exact(self) -> "Candidate":
        """Of one that loses precision."""
        return Candidate(self.backend, FULL_PRECISION)

    @property
    def gentler(self) -> "Candidate | None":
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

    @property
    def every_backend(self) -> tuple[Backend, ...]:
        return (*self.backends, *self.reserves)

    def backend(self, name: str) -> Backend:
        return next(backend for backend in self.every_backend if backend.name == name)

    def may_run_in_glue(self, name: str, options: TuneOptions) -> bool:
        backend = self.backend(name)
        return backend.runs_in_glue and (options.allows_pytorch or not backend.has_triton_model(self.release))

    def prefers_a_glue(self, file: GraphFile) -> bool:
        """Only a glue has somewhere to turn on a machine that it does not fit. A plan gains more from an ensemble."""
        return file.needs is not None and self.backend(file.backend).runs_in_glue

    def candidates(self, own_precision: str) -> list[Candidate]:
        """The more exact first: a later one has to be clearly faster."""
        found = [Candidate(backend, own_precision) for backend in self.backends]
        for precision in self.precisions if own_precision == FULL_PRECISION else ():
            for backend in self.backends:
                conversions = backend.conversions(precision, self.device, self.release)
                found += [Candidate(backend, precision, conversion) for conversion in conversions]
        return found


def choose_target(options: TuneOptions, table: Sequence[Backend]) -> Target:
    require_known(options.backends, [PYTORCH, *(backend.name for backend in table)])
    require_known(options.precisions, PRECISIONS)
    device = choose_device(options.device)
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
    return Target(device, release, usual_backends, precisions, races_pytorch, tuple(notes), reserves)
