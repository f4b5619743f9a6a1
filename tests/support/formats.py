"""`tests/formats/N` was written by the release that introduced format N."""

import shutil

from tests.support.commands import ROOT

FORMATS = ROOT / "tests" / "formats"


def stored_repository(version, folder):
    """Unpacks the repository of a format, and returns its path."""
    shutil.unpack_archive(FORMATS / str(version) / "repo.zip", folder / "repo")
    return folder / "repo"
