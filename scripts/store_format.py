"""Builds a small repository, and keeps it in `tests/formats/` as the example of the current format.

`make stored-format` runs this. Once a format has been released, its example is never written again.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from aitune_triton.runtime.values.storage import FORMAT_VERSION

_MODEL = """import torch


def load_model():
    return torch.nn.Linear(4, 2).eval()


def sample_inputs():
    return [torch.randn(2, 4)]
"""
_OPTIONS = "--backend=onnxruntime --device=cpu --min-share=0 --layout=glue --search-time=0 --concurrency=1 --no-cache"


def store_format(folder: Path) -> None:
    """Writes `repo.zip` and its `report.json` into the folder."""
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "model.py").write_text(_MODEL)
        build = [sys.executable, "-m", "aitune_triton", "build", "model.py", "--out=repo", *_OPTIONS.split()]
        subprocess.run(build, cwd=scratch, check=True)
        shutil.make_archive(str(folder / "repo"), "zip", Path(scratch, "repo"))
        shutil.copyfile(Path(scratch, "report.json"), folder / "report.json")


if __name__ == "__main__":
    store_format(Path(__file__).absolute().parents[1] / "tests" / "formats" / str(FORMAT_VERSION))
