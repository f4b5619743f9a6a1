"""Chooses the files that a request may read though no sample did, and notes the rest as left out."""

import ast
import collections
import glob
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from ...errors import BadInputError
from ...runtime.worker.left_out import LeftOut, digest_of

MAX_DATA_BYTES = 100 << 20
"""Of all the files that are copied only because a request might read them."""

MAX_DATA_FILES = 5000
"""Of one package, which may hold a data set."""

_MAX_ENTRIES = 20_000
"""Of one walk. A `model.py` may lie beside a data set, or in a home folder."""

_MAX_NAMED = 5
_CHECKPOINT_SUFFIXES = (
    *(".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".bin", ".gguf", ".ggml", ".onnx", ".onnx_data", ".onnx.data"),
    *(".h5", ".keras", ".pb", ".msgpack", ".tflite", ".engine", ".plan", ".nemo", ".pth.tar", ".pt.tar"),
)
_SECRET_SUFFIXES = (".env", ".pem", ".key")
# A virtual environment, a conda environment, and a Triton model.
_FOREIGN_FOLDER_MARKS = ("pyvenv.cfg", "conda-meta", "config.pbtxt")


def is_data(path: Path) -> bool:
    """Tells whether a file may be copied though nothing names it: it is not hidden, a checkpoint or a key."""
    name = path.name.lower()
    return not (name.startswith(".") or name.endswith((*_CHECKPOINT_SUFFIXES, *_SECRET_SUFFIXES)))


def files_under(folder: Path) -> Iterator[Path]:
    """Lists the files below a folder, the nearest first, except hidden ones and those of environments."""
    pending = collections.deque([folder])
    while pending:
        parent = pending.popleft()
        _, folder_names, file_names = next(os.walk(parent), ("", [], []))
        folders = [parent / name for name in sorted(folder_names)]
        pending += [child for child in folders if not (child.is_symlink() or _is_closed(child))]
        yield from (parent / name for name in sorted(file_names) if not name.startswith("."))


def _is_closed(folder: Path) -> bool:
    """Tells whether a folder is hidden, a cache, an environment or a Triton model, and so is not searched."""
    if folder.name.startswith(".") or folder.name in ("__pycache__", "node_modules", "site-packages"):
        return True
    return any(os.path.exists(folder / mark) for mark in _FOREIGN_FOLDER_MARKS)  # noqa: PTH110 (it may be unreadable)


def files_like(text: ast.JoinedStr, folder: Path) -> list[Path]:
    """Lists the files whose names an f-string such as `f"labels_{language}.json"` could give."""
    parts = [glob.escape(str(part.value)) if isinstance(part, ast.Constant) else "*" for part in text.values]
    pattern = "".join(parts)
    stem, suffix = os.path.splitext(pattern)  # noqa: PTH122
    # With less than that to go by, any file would match.
    is_specific = suffix[1:].isalnum() and any(map(str.isalnum, stem))
    if not is_specific or pattern.startswith(("/", "..")) or "\0" in pattern:
        return []
    return _matches(pattern, folder, recursive=False)


def declared_files(patterns: object, folder: Path, root: Path) -> list[Path]:
    """Lists what `data_files` names: files, folders and glob patterns, relative to the `folder` of `model.py`."""
    if not isinstance(patterns, list | tuple) or not all(isinstance(item, str | Path) for item in patterns):
        raise BadInputError('data_files must be a list of paths or patterns, such as ["labels/*.json"].')
    files: list[Path] = []
    for pattern in map(str, patterns):
        matches = _matches(glob.escape(pattern), folder, recursive=False) or _matches(pattern, folder, recursive=True)
        if not matches:
            raise BadInputError(f"data_files names {pattern!r}, which matches nothing in {folder}.")
        for path in matches:
            if not path.is_relative_to(root):
                raise BadInputError(f"data_files names {pattern!r}, outside {root}. Move it in there, or link to it.")
            files += files_under(path) if path.is_dir() else [path]
    return files


def _matches(pattern: str, folder: Path, recursive: bool) -> list[Path]:
    names = glob.glob(pattern, root_dir=folder, recursive=recursive)  # noqa: PTH207 (pathlib matches hidden files)
    return [Path(os.path.normpath(folder / name)) for name in sorted(names)]


def within_limit(files: Mapping[str, Path]) -> tuple[dict[str, Path], list[str]]:
    """Takes the smallest files first, up to `MAX_DATA_BYTES`. Returns them, and notes for the report."""
    sizes = {place: path.stat().st_size for place, path in files.items()}
    taken: dict[str, Path] = {}
    total = 0
    for place in sorted(files, key=lambda place: (sizes[place], place)):
        total += sizes[place]
        if total <= MAX_DATA_BYTES:
            taken[place] = files[place]
    notes = []
    if data := [place for place in taken if not place.endswith(".py")]:
        notes.append(f"These files were copied, as a request may read them: {_some(data)}.")
    if too_large := files.keys() - taken.keys():
        notes.append(
            f"These files were left out, as they are over {MAX_DATA_BYTES >> 20} MB with the rest: {_some(too_large)}. "
            "Name them in data_files if a request reads them."
        )
    return taken, notes


def _some(places: Collection[str]) -> str:
    more = f" and {len(places) - _MAX_NAMED} more" if len(places) > _MAX_NAMED else ""
    return ", ".join(sorted(places)[:_MAX_NAMED]) + more


def placeholders_in(listed: Iterable[Path], roots: Mapping[Path, Path], copied: Collection[str]) -> list[str]:
    """Returns the places of the files that are left out of the folders which the code lists."""
    places = [
        str(place / folder.relative_to(root) / name)
        for folder in listed
        for root, place in roots.items()
        if folder.is_relative_to(root)
        for name in next(os.walk(folder), ("", [], []))[2]
        if not name.startswith(".")
    ]
    return sorted(place for place in places if place not in copied)


def find_left_out(
    roots: Mapping[Path, Path], copied: Iterable[str], listed: Collection[Path], is_ignored: Callable[[Path], bool]
) -> LeftOut:
    """Notes what lies under the roots and is not `copied`. `roots` gives each one's place in the repository.

    The folders that the samples `listed` have a file or a placeholder for each name, so a request may list them too.
    """
    present = {path for place in map(Path, copied) for path in (place, *place.parents)}
    files, trees, incomplete = set[Path](), set[Path](), set[Path]()
    pending, entries = collections.deque(roots.items()), 0
    while pending:
        folder, place = pending.popleft()
        can_be_skipped = folder not in roots and place not in present
        if can_be_skipped and (entries > _MAX_ENTRIES or folder.is_symlink() or _is_closed(folder)):
            trees.add(place)
            continue
        _, folder_names, file_names = next(os.walk(folder), ("", [], []))
        entries += len(folder_names) + len(file_names)
        pending += [(folder / name, place / name) for name in folder_names if not is_ignored(folder / name)]
        missing = [name for name in file_names if place / name not in present and not is_ignored(folder / name)]
        files.update(place / name for name in missing)
        if folder not in listed and any(not name.startswith(".") for name in missing):
            incomplete.add(place)
    folders = {parent for place in files | trees for parent in place.parents} - present
    return LeftOut(*(frozenset(map(digest_of, places)) for places in (files | folders, trees, incomplete)))
