import os
import subprocess
import sys

import pytest

from tests.support.commands import QUICK, ROOT, linear, write_model


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_works_outside_the_checkout(source, tmp_path):
    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site-packages")}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path / "work", env=environment, text=True)

    write_model(tmp_path / "work", linear())
    if source == "wheel":
        python("-m", "pip", "wheel", "-q", "--no-deps", ROOT, "-w", tmp_path)
    elif not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    package = next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}")
    python("-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site-packages", package)
    assert str(tmp_path) in python("-c", "import aitune_triton; print(aitune_triton.__file__)")
    command = tmp_path / "site-packages" / "bin" / "aitune-triton"
    assert "agree with PyTorch" in python(command, "build", "model.py", "--out", "repo", *QUICK)
    python(command, "package", "repo", "--out", "deploy")
    assert (tmp_path / "work" / "deploy" / "Dockerfile").exists()
