"""Where files are kept, and whose they are."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from .. import __file__ as _package_file

PACKAGE_FOLDER = Path(_package_file).parent
STAGING_PREFIX = ".aitune-"
_INSTALLED_HOMES = (f"{sysconfig.get_path('stdlib')}/", f"{PACKAGE_FOLDER}/")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "aitune-triton"


def is_installed_code(path: str | Path) -> bool:
    """Tells whether a file belongs to Python, a library or this package, rather than to the user."""
    # On text, as it is asked of every file that a build imports.
    folders = f"/{path}/"
    return "/site-packages/" in folders or "/dist-packages/" in folders or f"{path}/".startswith(_INSTALLED_HOMES)


def users_modules() -> dict[str, ModuleType]:
    """Returns the imported modules that are the user's own, by name."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    own = [
        name
        for name, file in files.items()
        if isinstance(file, str) and file[:1] == "/" and not is_installed_code(file)
    ]
    return {name: sys.modules[name] for name in own if getattr(sys.modules[name], "__name__", None) == name}


def is_inside(path: Path, folders: Iterable[str | Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def import_root(module_name: str) -> Path:
    """Returns the folder on the path from which a module was imported."""
    file = Path(str(sys.modules[module_name].__file__))
    return file.parents[module_name.count(".") + (file.stem == "__init__")]
