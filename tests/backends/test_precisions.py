import numpy as np
import onnx
import pytest
import torch
from torch import nn

from aitune_triton.backends.conversion import ConversionJob
from aitune_triton.backends.onnx_files import save_model
from aitune_triton.backends.onnxruntime.long_sequences import rewrite_for_long_sequences
from aitune_triton.backends.precisions import PRECISIONS
from aitune_triton.runtime.graphs.onnx_session import open_session
from tests.support import networks
from tests.support.commands import build, read_report

MLP = """
def load_model(): return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)).eval()
def sample_inputs(): return [torch.randn(4, 32) for _ in range(4)]
"""


def convert(job, folder, name):
    (conversion,) = (way for precision in PRECISIONS.values() for way in precision.conversions if way.name == name)
    return conversion.apply(ConversionJob(job.source, folder, job.feeds))


def run_graph(path, job):
    with np.load(job.feeds[0]) as feed:
        return open_session(path).run(None, dict(feed))[0]


@pytest.mark.parametrize(
    ("conversion", "weights"), [("fp16", onnx.TensorProto.FLOAT16), ("int8", onnx.TensorProto.INT8)]
)
def test_the_weights_are_converted_and_the_output_keeps_its_dtype(conversion, weights, tmp_path, monkeypatch):
    job = networks.backend_job(*networks.cnn(), tmp_path, monkeypatch)
    converted = convert(job, tmp_path / "converted", conversion)
    assert weights in {tensor.data_type for tensor in onnx.load(converted).graph.initializer}
    np.testing.assert_allclose(run_graph(converted, job), run_graph(job.source, job), atol=0.05, strict=True)


def test_rounding_a_convolutions_weights_does_not_shift_its_output(tmp_path, monkeypatch):
    """Beside one large weight, all the others round to zero."""
    layer = nn.Conv2d(64, 1, 1)
    layer.weight.data = torch.tensor([1.0, *[0.005] * 63]).reshape(1, 64, 1, 1)
    job = networks.backend_job(layer, [torch.rand(2, 64, 8, 8)], tmp_path, monkeypatch)
    shift = (run_graph(convert(job, tmp_path / "converted", "int8"), job) - run_graph(job.source, job)).mean()
    assert abs(shift) < 0.01  # Uncorrected, it is 63 * 0.005 * 0.5.


class TiedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(2048, 128), nn.Linear(128, 128)

    def forward(self, ids):
        return nn.functional.linear(self.layer(self.table(ids)[:, -1]), self.table.weight)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.02), (4, 0.2)])
def test_weights_alone_are_converted_and_rows_stay_apart(bits, error, tmp_path, monkeypatch):
    job = networks.backend_job(TiedHead(), [torch.randint(2048, (3, 4))], tmp_path, monkeypatch)
    converted = convert(job, tmp_path / "converted", f"int{bits} weights")
    products = [node.op_type for node in onnx.load(converted).graph.node if node.op_type.startswith(("MatMul", "Gemm"))]
    assert products == ["MatMulNBits"] * 2
    exact = run_graph(job.source, job)
    assert np.linalg.norm(run_graph(converted, job) - exact) < error * np.linalg.norm(exact)
    session, ids = open_session(converted), np.arange(12).reshape(3, 4)
    together, alone = (session.run(None, {job.inputs[0]: rows})[0] for rows in (ids, ids[:1]))
    np.testing.assert_allclose(together[:1], alone, atol=1e-4)


def test_the_gentler_way_for_weights_spares_the_last_layer(tmp_path, monkeypatch):
    job = networks.backend_job(TiedHead(), [torch.randint(2048, (3, 4))], tmp_path, monkeypatch)
    gentler = PRECISIONS["int4"].conversions[0].gentler
    graph = onnx.load(gentler.apply(ConversionJob(job.source, tmp_path / "converted", job.feeds))).graph
    assert [node.op_type for node in graph.node if node.op_type.startswith("MatMul")] == ["MatMulNBits", "MatMul"]


@pytest.fixture(scope="module")
def attention_job(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        return networks.backend_job(*networks.transformer(), tmp_path_factory.mktemp("attention"), monkeypatch)


@pytest.mark.parametrize("conversion", ["fp16", "int8", "int8 dynamic", "int8 weights", "int4 weights"])
def test_attention_still_runs_in_blocks(conversion, attention_job, tmp_path):
    converted = convert(attention_job, tmp_path / "converted", conversion)
    rewritten = rewrite_for_long_sequences(converted, tmp_path / "store", True, ())
    assert "Softmax" not in {node.op_type for node in onnx.load(rewritten).graph.node}
    values = np.arange(1400).reshape(2, 700) % 50, np.ones((2, 700), bool)
    feed = dict(zip(attention_job.inputs, values, strict=True))
    whole, in_blocks = (open_session(path).run(None, feed)[0] for path in (converted, rewritten))
    np.testing.assert_allclose(in_blocks, whole, atol=0.02)


class NothingSeen(nn.Linear):
    def forward(self, x, seen):
        return super().forward(nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=seen) + x)


def test_calibration_passes_over_the_nan_of_a_masked_query(tmp_path, monkeypatch):
    sample = (torch.randn(2, 3, 8), torch.ones(2, 3, 3, dtype=torch.bool).tril(-1))
    job = networks.backend_job(NothingSeen(8, 8), [sample], tmp_path, monkeypatch)
    converted = convert(job, tmp_path / "converted", "int8")
    np.testing.assert_allclose(run_graph(converted, job), run_graph(job.source, job), atol=0.1)


def test_layers_that_would_overflow_stay_in_fp32(tmp_path, monkeypatch):
    module = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    module[0].weight.data = torch.eye(4) * 1e6
    job = networks.backend_job(module, [torch.rand(2, 4)], tmp_path, monkeypatch)
    converted = convert(job, tmp_path / "converted", "fp16")
    assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in onnx.load(converted).graph.initializer}
    np.testing.assert_allclose(run_graph(converted, job), run_graph(job.source, job), atol=0.01)


def int8_attempts(folder):
    return [attempt for attempt in read_report(folder)["attempts"] if "int8" in attempt["candidate"]]


def test_a_tolerance_that_int8_cannot_meet_falls_back_and_says_so(tmp_path):
    outcome = build(tmp_path, MLP, "--precision=int8", "--rtol=1e-4", "--atol=1e-5").ok()
    assert "stays in fp32, not int8" in outcome.out
    assert {attempt["status"] for attempt in int8_attempts(tmp_path)} == {"failed", "not run"}


def test_accept_judges_the_lower_precisions(tmp_path):
    accept = "def accept(expected, actual): return torch.cosine_similarity(expected, actual).min() > 0.9"
    build(tmp_path, MLP + accept, "--precision=int8").ok()
    assert read_report(tmp_path)["uses_accept"]
    assert {attempt["status"] for attempt in int8_attempts(tmp_path)} & {"passed", "chosen"}


@pytest.mark.models
def test_a_graph_over_2_gb_is_converted(tmp_path):
    width, layers = 8192, 9
    values = [onnx.helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [1, width]) for n in (0, layers)]
    nodes = [onnx.helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"], f"layer{n}") for n in range(layers)]
    graph = onnx.helper.make_graph(nodes, "large", values[:1], values[1:])
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 20)])
    for n in range(layers):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(width, dtype="f"), f"w{n}"))
    np.savez(feed := tmp_path / "feed.npz", x0=np.ones((1, width), "f"))
    job = ConversionJob(save_model(model, tmp_path / "source"), tmp_path / "converted", [feed])
    del model
    assert sum(file.stat().st_size for file in job.source.parent.iterdir()) > 2**31
    np.testing.assert_array_equal(run_graph(convert(job, job.folder, "fp16"), job), np.ones((1, width), "f"))
