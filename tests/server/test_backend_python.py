"""The embedded server with another Python than ours, as under Python 3.13 and later."""

import subprocess
import venv

import numpy as np
import psutil
import pytest
import torch
import tritonclient.grpc as triton
from onnx import TensorProto, helper
from tritonclient.utils import InferenceServerException

from aitune_triton.backends.table import BACKENDS
from aitune_triton.errors import CheckFailedError, MissingError
from aitune_triton.records.manifest import read_manifests
from aitune_triton.server import backend_python
from aitune_triton.server.backend_python import (
    BACKEND_PYTHON_VARIABLE,
    find_backend_python,
    require_packages_for,
    write_environment,
)
from aitune_triton.server.lifetime import running_server
from tests.support.clients import connected, infer, texts, wait_until
from tests.support.commands import ROOT
from tests.support.formats import stored_repository
from tests.support.program_backend import Programs

SIDES = (("input", "x"), ("output", "y"))


@pytest.fixture
def bare_python(tmp_path, monkeypatch):
    """A Python without any package, which Triton is told to use."""
    if find_backend_python().is_ours:
        venv.create(tmp_path / "bare", symlinks=True)
        monkeypatch.setenv(BACKEND_PYTHON_VARIABLE, str(tmp_path / "bare" / "bin" / "python"))


def write_graph_model(folder, backend, data_type):
    (folder / "1").mkdir(parents=True)
    sides = [f'{side} {{ name: "{name}" data_type: {data_type} dims: 2 }}' for side, name in SIDES]
    (folder / "config.pbtxt").write_text("\n".join([f'backend: "{backend}"', "max_batch_size: 4", *sides]))
    return folder / "1"


def write_lookup(folder, data_type="TYPE_INT64"):
    """An ONNX model that looks its input up in a table of three numbers."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.INT64, ["rows", 2]) for _, name in SIDES)
    table = helper.make_tensor("table", TensorProto.INT64, [3], [10, 20, 30])
    graph = helper.make_graph([helper.make_node("Gather", ["table", "x"], ["y"])], "lookup", [x], [y], [table])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    (write_graph_model(folder, "onnxruntime", data_type) / "model.onnx").write_bytes(model.SerializeToString())


def test_the_example_serves_and_triton_imports_none_of_our_packages(bare_python):
    with connected(ROOT / "model_repository") as client:
        answer = infer(client, {"text": texts("2 + 2000", "words")}, "tiny_text")
        processes = psutil.Process(client.server.process_id).children(recursive=True)
        stubs = [process for process in processes if process.name().startswith("triton_python")]
        libraries = [region.path for stub in stubs for region in stub.memory_maps()]
    assert answer["label"].tolist() == [[b"digits"], [b"letters"]]
    assert libraries
    assert not [path for path in libraries if "onnxruntime" in path or "libtorch" in path]


class Doubling(torch.nn.Module):
    def forward(self, x):
        return (x * 2,)


def test_graphs_answer_fail_alone_and_take_tritons_process_with_them(bare_python, tmp_path):
    repository = tmp_path / "a répo"
    write_lookup(repository / "lookup")
    program = torch.export.export(Doubling(), (torch.ones(1, 2),))
    ports = '[[["x", "float32", [-1, 2]]], [["y", "float32", [-1, 2]]]]'
    file = write_graph_model(repository / "double", "programs", "TYPE_FP32") / "model.pt2"
    torch.export.save(program, file, extra_files={"ports": ports})
    table = (Programs(), *BACKENDS)
    with running_server(repository, table=table) as server, triton.InferenceServerClient(server.url) as client:
        assert infer(client, {"x": np.array([[1, 2]], "f")}, "double")["y"].tolist() == [[2, 4]]
        with pytest.raises(InferenceServerException, match="out of data bounds"):
            infer(client, {"x": np.array([[0, 7]])}, "lookup")
        assert infer(client, {"x": np.array([[2, 0]])}, "lookup")["y"].tolist() == [[30, 10]]

        processes = psutil.Process(server.process_id).children(recursive=True)
        graph = next(process for process in processes if process.cmdline()[-2].endswith(":Programs"))
        stub = graph.parent()
        graph.kill()
        with pytest.raises(InferenceServerException):
            infer(client, {"x": np.ones((1, 2), "f")}, "double", client_timeout=1)
        wait_until(lambda: not stub.is_running() or stub.status() == psutil.STATUS_ZOMBIE, 10)


def test_a_config_that_the_native_backend_refuses_is_refused(bare_python, tmp_path):
    write_lookup(tmp_path / "repo" / "lookup", "TYPE_INT32")
    with pytest.raises(CheckFailedError, match="INT32"), running_server(tmp_path / "repo"):
        pass


def test_a_python_on_the_path_is_taken_where_ours_does_not_fit(tmp_path, monkeypatch):
    usual = find_backend_python()
    (tmp_path / "python3.12").write_text("#!/bin/sh\nexit 127\n")  # As pyenv's shim of a version that is not active.
    (tmp_path / "python3.12").chmod(0o755)
    (tmp_path / f"python{usual.version}").unlink(missing_ok=True)
    (tmp_path / f"python{usual.version}").symlink_to(usual.executable.resolve())
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(backend_python.sys, "executable", "/bin/false")
    found = find_backend_python()
    assert (found.executable.parent, found.version, found.is_ours) == (tmp_path, usual.version, False)
    with pytest.raises(MissingError, match="early release"):
        require_packages_for(read_manifests(stored_repository(1, tmp_path)))


def test_a_named_python_that_does_not_fit_is_an_error(monkeypatch):
    monkeypatch.setenv(BACKEND_PYTHON_VARIABLE, "/bin/true")
    with pytest.raises(MissingError, match=BACKEND_PYTHON_VARIABLE):
        find_backend_python()


def test_triton_finds_the_packages_on_pythonpath_before_the_installed_ones(tmp_path, monkeypatch):
    if not (python := find_backend_python()).is_ours:
        pytest.skip("another Python only relays")
    (tmp_path / "mine").mkdir()
    for name in ("numpy", "onnxruntime"):
        (tmp_path / "mine" / f"{name}.py").write_text("__version__ = 'mine'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "mine"))
    programs, _ = write_environment(python, tmp_path / "environment", [])
    script = "import numpy, onnxruntime; print(numpy.__version__, onnxruntime.__version__)"
    # Like Triton's, this Python ignores the variable.
    assert subprocess.check_output([programs / "python", "-E", "-c", script], text=True).split() == ["1.26.4", "mine"]


def test_a_model_file_on_pythonpath_is_not_taken_for_a_backend(tmp_path, monkeypatch):
    for owner in ("user", "backend"):
        (tmp_path / owner).mkdir()
        (tmp_path / owner / "model.py").write_text(f"owner = {owner!r}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "user"))
    programs, _ = write_environment(find_backend_python(), tmp_path / "environment", [])
    script = "import sys; sys.path += sys.argv[1:]; import model; print(model.owner)"
    command = [programs / "python", "-I", "-c", script, tmp_path / "backend", tmp_path]
    assert subprocess.check_output(command, text=True) == "backend\n"
