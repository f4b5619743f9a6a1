"""Which backends and precisions compete on this machine."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import MissingError
from ..host.devices import choose_device
from ..records.options import PYTORCH, TuneOptions, require_known
from ..records.releases import Release, find_release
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


@dataclass(frozen=True)
class Target:
    """Where the graphs will run."""

    device: str
    release: Release
    backends: tuple[Backend, ...]
    precisions: tuple[str, ...]
    races_pytorch: bool
    notes: tuple[str, ...]

    def backend(self, name: str) -> Backend:
        return next(backend for backend in self.backends if backend.name == name)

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
        if options.backends and backend.name not in options.backends:
            continue
        if not (reason := backend.why_unavailable(device)):
            backends.append(backend)
        elif options.backends:
            raise MissingError(f"{backend.title} cannot run on device {device}: {reason}.")
        else:
            notes.append(f"{backend.title} was not tried: {reason}.")
    if not backends and not options.backends:
        raise MissingError(" ".join([*notes, "Install one of them, or use --device cpu."]))
    usual = [name for name, precision in PRECISIONS.items() if precision.is_default_on_gpu and device != "cpu"]
    precisions = tuple(name for name in PRECISIONS if name in (FULL_PRECISION, *(options.precisions or usual)))
    races_pytorch = not options.backends or PYTORCH in options.backends
    release = find_release(options.triton_release)
    if TF32 in precisions and not any(backend.conversions(TF32, device, release) for backend in backends):
        raise MissingError(f"--precision {TF32} needs TensorRT on a GPU.")
    return Target(device, release, tuple(backends), precisions, races_pytorch, tuple(notes))
