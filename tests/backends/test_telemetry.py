import os
import subprocess
import sys

import pytest

DEVICE_ID = "Microsoft/DeveloperTools/.onnxruntime/deviceid"
"""ONNX Runtime writes it when its telemetry starts."""


@pytest.mark.parametrize("module", ["runtime.graphs.onnx_runner", "backends.onnxruntime.served_session"])
def test_onnx_runtime_starts_no_telemetry(module, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    subprocess.run([sys.executable, "-c", f"import aitune_triton.{module}"], env=environment, check=True)
    assert not (tmp_path / DEVICE_ID).exists()
