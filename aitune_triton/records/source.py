"""The user's files, and what else a repository needs in order to load their model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..runtime.worker.left_out import LeftOut


@dataclass(frozen=True)
class UserFiles:
    """The user's files, each under the relative path that it gets in a repository."""

    main_file: str
    files: dict[str, Path]
    files_to_load: dict[str, Path]
    """Needed only if the server must call `load_model()`."""
    hub_folders: tuple[Path, ...]
    hub_folders_to_load: tuple[Path, ...]
    outside_files: tuple[Path, ...]
    globals: dict[str, dict[str, Any]]
    """By module, the values that importing the files again would not give back."""
    set_up: str | None = None
    """What `load_model()` does outside the object that it returns, in words."""
    variables_read: tuple[str, ...] = ()
    """The environment variables that it reads."""
    left_out: LeftOut = field(default_factory=LeftOut)
    """All that lies among the user's files, and is not in `files`."""
    notes: tuple[str, ...] = ()
    placeholders: tuple[str, ...] = ()
    """Files that are left out of a folder which the code lists. Empty ones keep that list as it was."""
    origins: tuple[str, ...] = ()
    """The files that `load_model()` read, and the hub checkpoints with their revisions."""
