"""Tells the user's own code from libraries', by its file."""

import functools
import sysconfig
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]


@functools.cache
def is_users(file: str) -> bool:
    is_installed = {"site-packages", "dist-packages"}.intersection(Path(file).parts)
    is_standard = file.startswith("<frozen") or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return not (is_installed or is_standard or Path(file).is_relative_to(_PACKAGE))
