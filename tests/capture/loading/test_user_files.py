import shutil

import onnx

from aitune_triton.host.files import cache_folder
from tests.support.clients import connected, scale_of
from tests.support.commands import QUICK, run

SOURCE = """
from pathlib import Path
import torch
from parts.net import Net

def load_model(): return Net().eval()
def postprocess(model, y): return y * float((Path(__file__).parent / "data" / "factor.txt").read_text())
def sample_inputs(): return [torch.randn(2, 4)]  # Größe
"""
NET = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, input): return input * 3"


def test_neighbours_and_data_travel_whatever_the_paths_and_line_ends(tmp_path):
    folder = tmp_path / "mon modèle 'un'"
    files = {"modèle.py": "\ufeff" + SOURCE.replace("\n", "\r\n"), "parts/net.py": NET, "data/factor.txt": "5"}
    for name, text in (files | {"secret.txt": "not used"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    repository = tmp_path / "dépôt 1"
    (cache := tmp_path / "café").symlink_to(cache_folder().parent)
    run("build", folder / "modèle.py", "--name=model", "--out", repository, *QUICK, XDG_CACHE_HOME=str(cache)).ok()
    shutil.rmtree(folder)
    assert not list(repository.rglob("secret.txt"))
    with connected(repository) as client:
        assert scale_of(client) == 15


def test_an_old_release_limits_the_graph(tmp_path):
    ports = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", 4])] for name in "xy"]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "relu", *ports)
    newer = onnx.helper.make_model(graph, ir_version=11, opset_imports=[onnx.helper.make_opsetid("", 23)])
    onnx.save(newer, tmp_path / "model.onnx")
    run("build", "model.onnx", "--out", "repo", *QUICK, "--triton-release", "24.10", cwd=tmp_path).ok()
    (graph,) = map(onnx.load, (tmp_path / "repo").rglob("model.onnx"))
    assert graph.ir_version <= 10
    assert max(opset.version for opset in graph.opset_import) <= 21
