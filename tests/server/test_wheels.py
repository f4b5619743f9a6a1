import hashlib
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from aitune_triton.errors import MissingError
from aitune_triton.server.wheels import Wheel, unpacked


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A wheel in a folder that pip takes as its index."""
    path = tmp_path / "tool-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("tool/data.txt", "whole")
        archive.writestr("tool-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tool\nVersion: 1.0\n")
        archive.writestr("tool-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return path, Wheel("tool==1.0", ("manylinux2014",), (hashlib.sha256(path.read_bytes()).hexdigest(),))


def test_concurrent_fetches_end_whole_and_are_not_repeated(published):
    path, wheel = published
    with ThreadPoolExecutor() as pool:
        (folder,) = set(pool.map(unpacked, [wheel] * 3))
    path.unlink()
    assert (unpacked(wheel) / "tool" / "data.txt").read_text() == "whole"
    assert unpacked(wheel) == folder


def test_a_cut_off_download_leaves_no_broken_cache(published):
    path, wheel = published
    whole = path.read_bytes()
    path.write_bytes(whole[:-20])
    with pytest.raises(MissingError, match="could not fetch"):
        unpacked(wheel)
    path.write_bytes(whole)
    assert (unpacked(wheel) / "tool" / "data.txt").read_text() == "whole"


def test_another_file_of_that_name_is_refused(published):
    path, wheel = published
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("tool/extra.txt", "")
    with pytest.raises(MissingError):
        unpacked(wheel)
    assert not wheel.folder.exists()


def test_a_python_without_ensurepip_fetches(published, monkeypatch):
    """As Ubuntu's, and so that of NVIDIA's image."""
    monkeypatch.setitem(sys.modules, "ensurepip", None)
    assert (unpacked(published[1]) / "tool" / "data.txt").read_text() == "whole"
