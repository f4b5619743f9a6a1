from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from aitune_triton.runtime.graphs import onnx_session
from aitune_triton.runtime.graphs.onnx_binding import BoundSession
from aitune_triton.runtime.graphs.onnx_runner import OnnxRunner
from aitune_triton.runtime.values.messages import BFLOAT16

GRAPH = """
<ir_version: 10, opset_import: ["" : 20]>
doubling (bfloat16[N] x, bool[N] flag) => (bfloat16[N] y, bool[N] other) {
    wide = Cast <to = 1> (x)
    twice = Add (wide, wide)
    y = Cast <to = 16> (twice)
    other = Not (flag)
}
"""


@pytest.fixture
def path(tmp_path):
    onnx.save(onnx.parser.parse_model(GRAPH), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("length", [3, 0])
def test_bfloat16_goes_through_bound_memory_as_tensors_on_a_gpu_do(length, path):
    x = torch.tensor([1.5, 0, -3e30, 0, 7, 0]).bfloat16()[: 2 * length : 2]
    torch.testing.assert_close(OnnxRunner(path)({"x": x, "flag": x > 0}), {"y": 2 * x, "other": x <= 0})
    with pytest.raises(TypeError, match="'x' must be bfloat16"):
        OnnxRunner(path)({"x": x.half(), "flag": x > 0})


def test_bound_outputs_are_not_copied_and_last_as_long_as_their_views(path):
    runner, x = OnnxRunner(path), torch.arange(64).bfloat16()
    first = runner({"x": x, "flag": x > 0})["y"]
    view = first[1:]
    assert view._base is first
    assert not first.untyped_storage().resizable()  # It is the session's memory.
    del first
    for _ in range(3):
        runner({"x": -x, "flag": x > 0})
    assert runner._bound._dropped.qsize() == 2
    del runner
    torch.testing.assert_close(view, 2 * x[1:])


def test_a_run_on_a_stream_is_ordered_with_pytorch_and_never_makes_the_host_wait(path, monkeypatch):
    steps, session = [], onnx_session.open_session(path)
    run = session.run_with_iobinding

    def note_run(binding, options):
        steps.append(f"run, without a wait: {options.get_run_config_entry('disable_synchronize_execution_providers')}")
        run(binding, options)

    def stream(name):  # It has no way to make the host wait.
        return SimpleNamespace(
            device=0, name=name, wait_stream=lambda other: steps.append(f"{name} after {other.name}")
        )

    monkeypatch.setattr(session, "run_with_iobinding", note_run)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream("PyTorch"))
    x = torch.ones(3).bfloat16()
    outputs = BoundSession(session, torch.device("cpu"), stream("ours"), {})({"x": x, "flag": x > 0})
    torch.testing.assert_close(outputs["y"], 2 * x)
    assert steps == ["ours after PyTorch", "run, without a wait: 1", "PyTorch after ours"]


def test_the_embedded_backend_passes_bfloat16_as_two_bytes(path):
    def two_bytes(*values):
        return torch.tensor(values).bfloat16().view(torch.int16).numpy().view(BFLOAT16)

    feed = {"x": two_bytes(1.5, -3e30), "flag": np.array([True, False])}
    y, other = onnx_session.run_with_bfloat16(onnx_session.open_session(path), ["y", "other"], feed, BFLOAT16)
    assert (y.tobytes(), other.tolist()) == (two_bytes(3, -6e30).tobytes(), [False, True])


@pytest.mark.skipif(onnx_session.has_cuda_provider(), reason="it needs a CUDA provider that cannot start")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_cuda_session_preloads_its_libraries_has_no_tf32_and_never_runs_on_the_cpu(path, monkeypatch):
    steps, session = [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnx_session, "has_cuda_provider", lambda: True)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: steps.append("preload"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **k: steps.append(k) or session(*a, **k))
    with pytest.raises(RuntimeError, match="could not start its CUDA provider"):
        onnx_session.open_session(path, gpu=1, cuda_stream=77)
    options = {"device_id": "1", "use_tf32": "0", "user_compute_stream": "77"}
    assert steps == ["preload", {"providers": [("CUDAExecutionProvider", options)]}]
