"""Writes the graphs that `tune` made into a folder, and checks that they fit the object that they are loaded into."""

import hashlib
import itertools
import platform
import tempfile
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..backends.base import Backend
from ..backends.graph_store import copy_graphs, place_of_copy
from ..backends.table import BACKENDS
from ..errors import BadInputError, MissingError
from ..host.devices import device_choices
from ..host.files import file_digest
from ..host.libraries import distributions_of
from ..records.inspection import display_path
from ..records.tuning import TunedModule
from ..runtime.graphs.hardware import why_unmet
from ..runtime.graphs.proxy import Route
from ..runtime.specs import Contract, Needs
from ..runtime.state.digest import describe_code, digest_of
from ..runtime.state.walker import Scope, walk
from ..runtime.values.class_names import ClassTable
from ..runtime.values.storage import FormatError, read_json, write_json

INDEX_FILE, GRAPHS_FOLDER = "aitune-tuned.json", "aitune-graphs"


@dataclass(frozen=True)
class SavedGraph:
    """A compiled file, and the calls that it may answer."""

    contract: Contract
    backend: str
    path: Path
    needs: Needs | None
    built_with: dict[str, str] | None


@dataclass(frozen=True)
class Origin:
    """What a module's graphs were traced from. Any other module would answer differently."""

    versions: dict[str, str]
    """Of Python, and of the libraries that define the module's layers."""
    code: str
    state: str
    """Digests of the user's code that ran, and of every weight and setting that it could read."""


@dataclass(frozen=True)
class SavedModule:
    """One tuned module."""

    path: str
    candidate: str
    origin: Origin
    graphs: tuple[SavedGraph, ...]
    classes: tuple[str, ...]
    """The names of the classes that its results are built of."""


@dataclass(frozen=True)
class SavedTuning:
    """All that `tune` made. In a folder, its paths are relative to that."""

    device: str
    modules: tuple[SavedModule, ...]
    checksums: dict[str, str]


def describe_module(module: torch.nn.Module, tuned: TunedModule, classes: ClassTable) -> SavedModule:
    """Notes what is needed to use a module's graphs elsewhere. The module must be as it was when it was tuned."""
    graphs = []
    for graph in tuned.graphs:
        (file,) = graph.files  # Only an ensemble's graph has several.
        graphs.append(SavedGraph(graph.contract, file.backend, file.path, file.needs, file.built_with))
    outcomes = repr([graph.contract.outcome for graph in graphs])
    built = tuple(name for name in classes.seen if repr(name) in outcomes)
    return SavedModule(tuned.path, tuned.candidate, _origin_of(module, graphs), tuple(graphs), built)


def write_tuning(tuning: SavedTuning, folder: Path) -> None:
    """Writes the index and the graphs, in place of earlier ones. Other files in the folder are left alone."""
    if local := [name for module in tuning.modules for name in module.classes if "<locals>" in name]:
        raise BadInputError(f"Another process could not import {local[0]}. Define that class at the top of a module.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft, modules = Path(scratch), []
        (draft / GRAPHS_FOLDER).mkdir()
        copy_graphs([graph.path for module in tuning.modules for graph in module.graphs], draft / GRAPHS_FOLDER)
        numbers = itertools.count()
        for module in tuning.modules:
            graphs = []
            for graph in module.graphs:
                copy = GRAPHS_FOLDER / place_of_copy(graph.path, next(numbers))
                graphs.append(replace(graph, path=copy))
            modules.append(replace(module, graphs=tuple(graphs)))
        files = sorted(path for path in draft.rglob("*") if path.is_file())
        checksums = {str(path.relative_to(draft)): file_digest(path) for path in files}
        write_json(draft / INDEX_FILE, SavedTuning(tuning.device, tuple(modules), checksums))
        if (folder / GRAPHS_FOLDER).exists():
            (folder / GRAPHS_FOLDER).rename(draft / "replaced")
        for name in (GRAPHS_FOLDER, INDEX_FILE):
            (draft / name).rename(folder / name)


def read_tuning(folder: Path) -> SavedTuning:
    """Reads a folder whose files are whole, and whose graphs can run on this machine."""
    if not (folder / INDEX_FILE).is_file():
        raise BadInputError(f"{folder} has no {INDEX_FILE}. Give a folder that the result of tune() was saved to.")
    try:
        tuning = read_json(folder / INDEX_FILE, SavedTuning)
    except FormatError as error:
        raise BadInputError(str(error)) from None
    for name, checksum in tuning.checksums.items():
        if not (folder / name).is_file() or file_digest(folder / name) != checksum:
            raise BadInputError(f"{folder / name} is missing or damaged. Tune and save again.")
    for module in tuning.modules:
        if problem := next(_problems_of_this_machine(module, tuning.device), None):
            raise MissingError(f"The graphs of {display_path(module.path)} cannot run here: {problem}. Tune again.")
    return tuning


def require_same_module(saved: SavedModule, modules: Mapping[str, torch.nn.Module]) -> None:
    """Raises `BadInputError` unless the module at that path is the one that was tuned."""
    name = display_path(saved.path)
    if saved.path not in modules:
        raise BadInputError(f"The object does not hold {name}, which was tuned. Give the same kind of object.")
    then, now = saved.origin, _origin_of(modules[saved.path], saved.graphs)
    for library, version in then.versions.items():
        if now.versions.get(library) != version:
            present = now.versions.get(library, "none")
            raise BadInputError(f"{name} was tuned with {library} {version}, and here it has {present}. Tune again.")
    if now.code != then.code:
        raise BadInputError(f"The code of {name} is not the code that was tuned. Tune again.")
    if now.state != then.state:
        raise BadInputError(
            f"The weights, devices or attributes of {name} are not those that were tuned. Load the same checkpoint, "
            "and call the object once if its first call sets something up; or else tune again."
        )


def find_classes(saved: SavedModule) -> ClassTable:
    """Imports the classes of a module's results, so that a call cannot fail for lack of one."""
    classes = ClassTable()
    for name in saved.classes:
        try:
            classes.find(name)
        except (ImportError, AttributeError) as error:
            raise BadInputError(f"{display_path(saved.path)} needs the class {name}: {error}.") from None
    return classes


def open_saved_routes(saved: SavedModule, folder: Path, device: str) -> list[Route]:
    """Opens the graphs of one module."""
    return [(graph.contract, _backend_of(graph).open_runner(folder / graph.path, device)) for graph in saved.graphs]


def _backend_of(graph: SavedGraph) -> Backend:
    return next(backend for backend in BACKENDS if backend.name == graph.backend)


def _problems_of_this_machine(module: SavedModule, device: str) -> Iterator[str]:
    try:
        device_choices(device)
    except MissingError:
        yield f"they need {device}, which PyTorch does not see"
    for graph in module.graphs:
        backend = _backend_of(graph)
        if reason := why_unmet(graph.needs, device) or backend.why_cannot_run(device):
            yield f"{backend.title}: {reason}"
        if graph.built_with:
            for problem in backend.host_problems(display_path(module.path), graph.built_with, device, is_native=False):
                yield problem.removesuffix(".")


def _origin_of(module: torch.nn.Module, graphs: Sequence[SavedGraph]) -> Origin:
    """Reads all of a module. The guard of a call reads only a few values of each large weight, and no code."""
    names = frozenset(name for graph in graphs for name in graph.contract.reads.names)
    homes = frozenset(home for graph in graphs for home in graph.contract.reads.homes)
    places = list(walk([("", module)], Scope(homes, names, makes_cells=False)))
    code = hashlib.sha256()
    for place in places:
        if type(place.value) is types.FunctionType:
            for part in describe_code(place.value.__code__):
                code.update(repr(part).encode())
    defining = {cls.__module__ for member in module.modules() for cls in type(member).__mro__}
    versions = {"Python": ".".join(platform.python_version_tuple()[:2]), **distributions_of(defining)}
    return Origin(versions, code.hexdigest()[:32], digest_of(places, reads_all_values=True))
