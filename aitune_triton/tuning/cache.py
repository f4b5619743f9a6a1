"""Keeps what a build found, under keys made of all that it depends on.

The live server checks every build's answers, whatever came from here.
"""

import functools
import importlib.metadata
import logging
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from ..backends.graph_store import copy_graphs, place_of_copy
from ..errors import may_pass
from ..host.files import PACKAGE_FOLDER, cache_folder, file_digest
from ..host.machine import hardware
from ..records.options import TuneOptions
from ..records.source import UserFiles
from ..records.survey import Survey
from ..records.tuning import GraphFile, Tuning
from ..records.user_model import UserModel
from .fingerprint import code_without, fingerprint

logger = logging.getLogger(__name__)

T = TypeVar("T")
_MAX_BYTES = 10 << 30
_RESULT_FILE, _DIGESTS_FILE = "result.pickle", "digests.txt"


class NoCache:
    """A cache that keeps nothing, and so computes everything.

    It is for `--no-cache`, and for a live object: nothing shows whether the code behind that has changed.
    """

    def __init__(self) -> None:
        self.reused: list[str] = []
        """What came from the cache, in words."""
        self._problem: str | None = None

    @property
    def notes(self) -> list[str]:
        reused = f"From the cache: {', '.join(self.reused)}. --no-cache does them again." if self.reused else None
        return list(filter(None, (reused, self._problem)))

    def survey(self, samples: object, run: Callable[[], Survey]) -> Survey:
        return run()

    def batch_size(self, requests: object, search: Callable[[], int]) -> int:
        return search()

    def tuning(
        self, evidence: object, scratch: Path, tune: Callable[[], Tuning], holds: Callable[[Tuning], bool]
    ) -> Tuning:
        return tune()

    def measured(self, what: str, evidence: object, measure: Callable[[], T]) -> T:
        return measure()

    def measurement(self, evidence: object) -> Any:
        """Returns what `keep_measurement` was given, or None."""
        return None

    def keep_measurement(self, evidence: object, measured: object) -> None:
        pass


class BuildCache(NoCache):
    """Keeps a build's results on disk. Each entry is a folder with a result, the files it names, and their digests."""

    def __init__(self, model: UserModel, options: TuneOptions) -> None:
        super().__init__()
        self._model = model
        self._options = options
        self._root = cache_folder() / "tuning"
        self._root.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self._root / "lock")
        self._survey_key = self._graphs_key = ""

    def survey(self, samples: object, run: Callable[[], Survey]) -> Survey:
        """Returns the cached survey, or calls `run` and keeps its result.

        `samples` hold PyTorch's answers of today, which notice a change that no file shows.
        """
        self._survey_key = fingerprint((self._network_key, self._file_digests, samples))
        return self._remembered("the probes", self._survey_key, run)

    def batch_size(self, requests: object, search: Callable[[], int]) -> int:
        """Returns the cached batch size, or calls `search` and keeps its result.

        Timing is noisy, and another batch size would make every graph another one.
        """
        return self._remembered(None, fingerprint((self._network_key, requests)), search)

    def tuning(
        self, evidence: object, scratch: Path, tune: Callable[[], Tuning], holds: Callable[[Tuning], bool]
    ) -> Tuning:
        """Returns the cached graphs, copied into `scratch`, or calls `tune` and keeps its result.

        Graphs that were tuned with another `postprocess`, or to other answers, are used only if `holds`.
        """
        entry, copy = self._root / fingerprint((self._network_key, evidence)), scratch / "cached"
        if found := self._read(entry, copy):
            survey_key, stored = found[0]
            tuning = _with_files(stored, lambda file: replace(file, path=copy / file.path, warmup=copy / file.warmup))
            if survey_key == self._survey_key or holds(tuning):
                self.reused.append("the tuned graphs")
                self._graphs_key = repr(stored.attempts)
                return tuning
        tuning = tune()
        stored = _with_files(tuning, functools.partial(_as_stored, tuning))
        if any(map(may_pass, (*(attempt.reason for attempt in tuning.attempts), *tuning.notes))):
            self._problem = "An attempt ran out of memory or time, so the graphs were not cached."
        else:
            self._write(entry, (self._survey_key, stored), functools.partial(_copy_files, tuning, stored))
        self._graphs_key = repr(stored.attempts)
        return tuning

    def measured(self, what: str, evidence: object, measure: Callable[[], T]) -> T:
        return self._remembered(what, self._key_of_speed(evidence), measure)

    def measurement(self, evidence: object) -> Any:
        if found := self._read(self._root / self._key_of_speed(evidence), None):
            self.reused.append("the measurement")
        return found[0] if found else None

    def keep_measurement(self, evidence: object, measured: object) -> None:
        self._write(self._root / self._key_of_speed(evidence), measured, lambda _: None)

    def find_trace(self, evidence: object) -> Any:
        """Returns what `keep_trace` was given, whatever the weights were then, or None."""
        found = self._read(self._root / self._key_of_trace(evidence), None)
        return found[0] if found else None

    def keep_trace(self, evidence: object, trace: object) -> None:
        self._write(self._root / self._key_of_trace(evidence), trace, lambda _: None)

    def _key_of_trace(self, evidence: object) -> str:
        """Returns a trace's key, made of the installation, the user's Python files and `evidence`.

        The main file is left out, as it names the checkpoint. `evidence` has those of its functions that ran.
        """
        main_file = self._source.main_file if self._source else None
        code = [digest for place, digest in self._file_digests.items() if place.endswith(".py") and place != main_file]
        return fingerprint((self._installation_key, code, evidence))

    @functools.cached_property
    def _installation_key(self) -> str:
        ours = sorted(map(file_digest, PACKAGE_FOLDER.rglob("*.py")))
        libraries = sorted(f"{d.name} {d.version}" for d in importlib.metadata.distributions())
        return fingerprint((libraries, sys.version, hardware(), ours))

    def _key_of_speed(self, evidence: object) -> str:
        return fingerprint((self._survey_key, self._graphs_key, evidence))

    @functools.cached_property
    def _network_key(self) -> str:
        """The digest of the model, its files and data, the options and the installation: all but `postprocess`."""
        model, files = self._model, dict(self._file_digests)
        if source := self._source:
            files[source.main_file] = code_without(source.files[source.main_file], "postprocess")
        data = [
            {name: value for name, value in space.items() if not name.startswith("__") and name != "postprocess"}
            for space in model.namespaces.values()
        ]
        facts = (self._installation_key, files, self._options)
        return fingerprint((facts, model.pipeline.model, model.dynamic_shapes, data))

    @functools.cached_property
    def _source(self) -> UserFiles | None:
        """The files that the samples needed."""
        return self._model.source() if self._model.source else None

    @functools.cached_property
    def _file_digests(self) -> dict[str, str]:
        files = self._source.files if self._source else {}
        return {place: file_digest(path) for place, path in sorted(files.items())}

    def _remembered(self, what: str | None, key: str, compute: Callable[[], T]) -> T:
        if found := self._read(self._root / key, None):
            self.reused += [what] if what else []
            result: T = found[0]
        else:
            self._write(self._root / key, result := compute(), lambda _: None)
        return result

    def _read(self, entry: Path, copy_to: Path | None) -> tuple[Any] | None:
        with self._lock:
            if not entry.is_dir():
                return None
            digests = entry / _DIGESTS_FILE
            if not digests.is_file() or digests.read_bytes() != _digests_of(entry):
                logger.warning("An entry of the cache is damaged, and is made again")
                shutil.rmtree(entry)
                return None
            entry.touch()
            if copy_to:
                shutil.copytree(entry, copy_to)
            return (pickle.loads((entry / _RESULT_FILE).read_bytes()),)

    def _write(self, entry: Path, result: object, add_files: Callable[[Path], None]) -> None:
        try:
            with self._lock, tempfile.TemporaryDirectory(dir=self._root) as folder:
                (draft := Path(folder) / "entry").mkdir()
                add_files(draft)
                (draft / _RESULT_FILE).write_bytes(pickle.dumps(result))
                (draft / _DIGESTS_FILE).write_bytes(_digests_of(draft))
                shutil.rmtree(entry, ignore_errors=True)
                draft.rename(entry)
                self._prune(entry)
        except OSError as error:
            self._problem = f"Not all of this build was cached: {error}."

    def _prune(self, newest: Path) -> None:
        size = 0
        for entry in sorted(filter(Path.is_dir, self._root.iterdir()), key=lambda path: -path.stat().st_mtime):
            size += sum(path.stat().st_size for path in entry.rglob("*"))
            if size > _MAX_BYTES and entry != newest:
                shutil.rmtree(entry)


def _digests_of(entry: Path) -> bytes:
    files = sorted(path for path in entry.rglob("*") if path.is_file() and path.name != _DIGESTS_FILE)
    return "".join(f"{file_digest(path)} {path.relative_to(entry)}\n" for path in files).encode()


def _with_files(tuning: Tuning, change: Callable[[GraphFile], GraphFile]) -> Tuning:
    modules = tuple(
        replace(module, graphs=tuple(replace(graph, files=tuple(map(change, graph.files))) for graph in module.graphs))
        for module in tuning.modules
    )
    return replace(tuning, modules=modules)


def _as_stored(tuning: Tuning, file: GraphFile) -> GraphFile:
    """Returns `file` as the cache stores it, with paths that are relative to the cache entry's folder."""
    number = tuning.files.index(file)
    return replace(file, path=place_of_copy(file.path, number), warmup=Path(f"{number}.npz"), shared=None)


def _copy_files(tuning: Tuning, stored: Tuning, entry: Path) -> None:
    copy_graphs([file.path for file in tuning.files], entry)
    for file, copy in zip(tuning.files, stored.files, strict=True):
        shutil.copyfile(file.warmup, entry / copy.warmup)
