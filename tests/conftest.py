import os
import shutil

import pytest
from hypothesis import settings

from aitune_triton.host.devices import hide_gpus
from aitune_triton.host.files import cache_folder
from tests.support import hostile
from tests.support.commands import build, linear

# The tests are the same on every machine. Builds are also forked, which a process that has started CUDA cannot be.
hide_gpus()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """An empty tuning cache, with the user's copy of NVIDIA's wheels."""
    wheels, home = cache_folder() / "wheels", tmp_path_factory.mktemp("cache")
    wheels.mkdir(parents=True, exist_ok=True)
    (home / "aitune-triton").mkdir()
    (home / "aitune-triton" / "wheels").symlink_to(wheels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(wheels.parents[1] / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(home))
        patch.delenv("GITHUB_STEP_SUMMARY", raising=False)
        yield


@pytest.fixture(scope="session")
def doubler(tmp_path_factory, own_cache):
    """A built repository whose glue answers `2 * input`. Tests that change it take `copy_of_doubler`."""
    folder = tmp_path_factory.mktemp("doubler")
    build(folder, linear(2), "--model-version", "1").ok()
    return folder / "repo"


@pytest.fixture
def copy_of_doubler(doubler, tmp_path):
    return shutil.copytree(doubler, tmp_path / "repo")


@pytest.fixture(scope="session")
def hostile_build(tmp_path_factory, own_cache):
    """The folder of a measured build of `support.hostile`."""
    folder = tmp_path_factory.mktemp("hostile")
    flags = ["--backend=onnxruntime", "--device=cpu", "--layout=glue", "--search-time=0", "--concurrency=1,2"]
    build(folder, hostile.SOURCE, *flags, base=()).ok()
    return folder
