import subprocess
import sys

import torch

from tests.support.commands import ROOT


def test_the_command_skips_by_name_and_writes_one_file(tmp_path):
    flags = ["--device=cpu", "--only=tensorrt runs a cnn", f"--out={tmp_path / 'check.txt'}"]
    assert subprocess.run([sys.executable, "-m", "tests.gpu", *flags], cwd=ROOT).returncode == 3
    (file,) = tmp_path.iterdir()
    assert "skipped tensorrt runs a cnn: TensorRT: it needs an NVIDIA GPU" in file.read_text()
    assert f"torch {torch.__version__}" in file.read_text()
