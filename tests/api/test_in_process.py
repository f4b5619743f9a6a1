import logging
import types

import pytest
import torch
from torch import nn

import aitune_triton
from aitune_triton import AituneError, RecordingModule


class Pipeline:
    def __init__(self):
        self.stages = [nn.Sequential(nn.Linear(4, 4), nn.ReLU())]
        self.heads = {"main": nn.Linear(4, 2), "unused": nn.Linear(4, 2)}
        self.extras = types.SimpleNamespace(alias=self.stages[0], owner=self)

    @property
    def broken(self):
        raise RuntimeError("not readable")

    def __call__(self, x):
        return self.heads["main"](self.stages[0](self.stages[0](x)))


def samples():
    return [torch.randn(2, length, 4) for length in (3, 9)]


def test_inspect_finds_what_runs_and_leaves_the_object_alone(capsys):
    pipeline = Pipeline()
    before = dict(vars(pipeline.stages[0]))
    inspection = aitune_triton.inspect(pipeline, samples(), number_of_iterations=4)
    top = inspection.get_modules()
    assert {info.object_path: info.execution_count for info in top} == {"stages.0": 8, "heads.main": 4}
    assert inspection.get_modules(limit=1) == [max(top, key=lambda info: info.total_execution_time)]
    assert inspection.get_modules(min_execution_percentage=1) == []
    inner = next(info for info in inspection.modules if info.object_path == "stages.0.0")
    assert (inner.parent.module, inner.num_parameters) == (pipeline.stages[0], 20)
    assert inner.depth == inner.parent.depth + 1
    assert vars(pipeline.stages[0]) == before
    inspection.describe()
    assert "heads.main" in capsys.readouterr().out


def test_inspect_takes_a_data_loader_and_a_function():
    layer = nn.Linear(4, 2)
    loader = torch.utils.data.DataLoader(torch.randn(6, 4), batch_size=2)
    (info,) = aitune_triton.inspect(layer, loader, lambda x: layer(x).sum()).get_modules()
    assert info.module is layer


def test_wrap_records_the_users_own_loop_and_tune_takes_over(caplog):
    pipeline, x = Pipeline(), torch.randn(3, 5, 4)
    expected = pipeline(x)
    assert aitune_triton.wrap(pipeline, ["stages.0", pipeline.heads["main"]], {"stages.0": "first"}) is pipeline
    recording = RecordingModule.of(pipeline.heads["main"])
    assert not recording.has_enough_samples
    for sample in samples():
        pipeline(sample)
    (spec,) = recording.graph_specs
    assert (spec.inputs[0].min_shape, spec.inputs[0].max_shape) == ((2, 3, 4), (2, 9, 4))
    assert recording.has_enough_samples
    assert [sample["input"].shape[1] for sample in recording.samples(spec)] == [3, 9]

    result = aitune_triton.tune(pipeline, backends=["onnxruntime"], device="cpu")
    assert result.tuned == {"stages.0": "onnxruntime fp32", "heads.main": "onnxruntime fp32"}
    with caplog.at_level(logging.WARNING):
        torch.testing.assert_close(pipeline(x), expected)
        assert "runs in PyTorch" not in caplog.text
        assert pipeline(torch.randn(4)).shape == (2,)
        assert "runs in PyTorch" in caplog.text


def test_misuse_says_what_to_do():
    with pytest.raises(AituneError, match="wrap"):
        aitune_triton.tune(Pipeline())
    with pytest.raises(AituneError, match="'nobody'"):
        aitune_triton.wrap(Pipeline(), ["nobody"])
    with pytest.raises(AituneError, match="Nothing was recorded"):
        aitune_triton.tune(aitune_triton.wrap(Pipeline(), ["stages.0"]))
