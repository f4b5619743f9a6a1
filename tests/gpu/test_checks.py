import subprocess
import sys

import pytest
import torch

from tests.gpu.checks import CHECKS, SkippedError
from tests.support.commands import ROOT


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", CHECKS)
def test_on_a_gpu(name, tmp_path):
    try:
        CHECKS[name]("cuda:0", tmp_path)
    except SkippedError as reason:
        pytest.skip(str(reason))


def test_the_command_skips_by_name_and_writes_one_file(tmp_path):
    flags = ["--device=cpu", "--only=tensorrt runs a cnn", f"--out={tmp_path / 'check.txt'}"]
    assert subprocess.run([sys.executable, "-m", "tests.gpu", *flags], cwd=ROOT).returncode == 3
    (file,) = tmp_path.iterdir()
    assert "skipped tensorrt runs a cnn: TensorRT: it needs an NVIDIA GPU" in file.read_text()
    assert f"torch {torch.__version__}" in file.read_text()
