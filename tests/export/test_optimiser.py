import math

import onnx
import onnxruntime
import onnxscript.optimizer
import pytest
import torch

from benchmarks.operators.path import Exported

CONFIDENT = torch.tensor([[15.0, -15.0]])


@pytest.fixture(scope="module")
def with_epsilon():
    return Exported(lambda x: torch.log(x.softmax(1) + 1e-9), torch.ones(1, 2))


def test_a_small_epsilon_stays(with_epsilon):
    assert with_epsilon(CONFIDENT)[0, 1].item() == pytest.approx(math.log(1e-9), rel=1e-4)


def test_it_outlasts_the_stock_optimiser_that_a_fusion_runs(with_epsilon):
    model = onnxscript.optimizer.optimize(onnx.load_from_string(with_epsilon.file_bytes))
    (answer,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"input.x.0": CONFIDENT.numpy()})
    assert answer[0, 1] == pytest.approx(math.log(1e-9), rel=1e-4)


def test_a_factor_near_one_stays_and_crossed_bounds_are_not_joined():
    graph = Exported(lambda x: (x * 1.000005 > x, x.clamp(0, 1).clamp(2, 3)), torch.ones(2))
    assert [result.tolist() for result in graph(torch.tensor([0.5, 9.0]))] == [[True, True], [2, 2]]
