"""The plan runner on host memory, with a double of an engine that computes `2 * x` at the addresses that it is given.

Each call is held to TensorRT's own bindings. Only a GPU can run a real plan: see `tests/gpu`.
"""

import contextlib
import ctypes
import enum
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

from aitune_triton.backends.tensorrt.runner import TensorRTRunner
from aitune_triton.runtime.graphs.lent_weights import WEIGHT_INPUT, lending, save_weight
from tests.support.tensorrt_bindings import Watched

TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
DataType = enum.Enum("DataType", "INT32 FLOAT")


class IExecutionContext:
    takes_addresses = True

    def __init__(self):
        self.addresses = {}

    def set_optimization_profile_async(self, index, stream):
        return True

    def set_input_shape(self, name, shape):
        self.shape = shape
        return True

    def get_tensor_shape(self, name):
        return self.shape

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return self.takes_addresses

    def execute_async_v3(self, stream):
        if not all(address and address % 256 == 0 for address in self.addresses.values()):
            return False
        x, y = (np.ctypeslib.as_array((ctypes.c_int32 * self.shape[0]).from_address(self.addresses[n])) for n in "xy")
        y[:] = 2 * x
        return True


class ICudaEngine:
    num_io_tensors, num_optimization_profiles = 2, 1

    def get_tensor_name(self, index):
        return "xy"[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.OUTPUT if name == "y" else TensorIOMode.INPUT

    def get_tensor_dtype(self, name):
        return DataType.FLOAT if name.startswith(WEIGHT_INPUT) else DataType.INT32

    def get_tensor_shape(self, name):
        return (-1,)

    def get_tensor_profile_shape(self, name, index):
        return [(0,), (4,), (8,)]

    def create_execution_context(self):
        return IExecutionContext()


@pytest.fixture
def runner(open_runner):
    return open_runner()


@pytest.fixture
def open_runner(monkeypatch, tmp_path):
    plugins = []

    class Runtime:
        def __init__(self, logger):
            pass

        def deserialize_cuda_engine(self, plan):
            return ICudaEngine() if plugins else None

    trt = ModuleType("tensorrt")
    trt.Logger = type("Logger", (), {"ERROR": 1, "__init__": lambda self, severity: None})
    trt.Runtime, trt.TensorIOMode = Runtime, TensorIOMode
    trt.init_libnvinfer_plugins = lambda logger, namespace: plugins.append(namespace)
    watched = Watched(trt)
    watched.__spec__ = None
    stream = SimpleNamespace(cuda_stream=0, device=0, wait_stream=lambda _: None)  # It cannot make the host wait.
    monkeypatch.setitem(sys.modules, "tensorrt", watched)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    (tmp_path / "model.plan").touch()
    return lambda: TensorRTRunner(tmp_path / "model.plan", "cpu")


NUMBERS = torch.arange(9, dtype=torch.int32)
INPUTS = {"a slice": NUMBERS[1:4], "strided": NUMBERS[::2], "int64": NUMBERS[:5].long(), "empty": NUMBERS[:0]}


@pytest.mark.parametrize("x", INPUTS.values(), ids=INPUTS)
def test_the_engine_gets_aligned_memory_of_its_own_dtype(x, runner):
    assert runner({"x": x})["y"].tolist() == (2 * x).tolist()


def test_what_the_engine_refuses_is_an_error(runner, monkeypatch):
    with pytest.raises(RuntimeError, match="no profile"):
        runner({"x": NUMBERS})
    monkeypatch.setattr(IExecutionContext, "takes_addresses", False)
    with pytest.raises(RuntimeError, match="refuses the memory of 'x'"):
        runner({"x": NUMBERS[:2]})


def test_a_plan_reads_a_lent_weight_where_pytorch_holds_it(open_runner, monkeypatch, tmp_path):
    memory = torch.randn(128 * 128 + 64)
    layer = torch.nn.Linear(128, 128)
    layer.weight.data = memory[-memory.data_ptr() % 256 // 4 :][: 128 * 128].view(128, 128)  # As CUDA aligns it.
    name = WEIGHT_INPUT + save_weight(layer.weight, tmp_path / "model.plan")
    monkeypatch.setattr(ICudaEngine, "num_io_tensors", 3)
    monkeypatch.setattr(ICudaEngine, "get_tensor_name", lambda _, index: ("x", "y", name)[index])
    with lending(layer):
        runner = open_runner()
    assert [port.name for port in runner.inputs] == ["x"]
    assert runner({"x": NUMBERS[:2]})["y"].tolist() == [0, 2]
    assert runner._contexts[0].target.addresses[name] == layer.weight.data_ptr()


def test_the_bindings_know_a_wrong_call():
    engine = Watched(ICudaEngine())
    with pytest.raises(AssertionError, match="has no num_bindings"):
        _ = engine.num_bindings
    with pytest.raises(AssertionError, match="does not take 2"):
        engine.get_tensor_name(0, 1)
