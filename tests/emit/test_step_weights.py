from types import SimpleNamespace

import pytest
import torch

from aitune_triton.emit.step_weights import steps_without_weights
from aitune_triton.runtime.graphs.gpu_settings import large_ones_on_host
from aitune_triton.runtime.pipeline import Pipeline

INDEX = torch.ones(1024, 512)
STEPS = {
    "large tensors of its own": ("preprocess", lambda model, x: {"input": x.repeat(512, 1) + 1}, False),
    "a small weight": ("postprocess", lambda model, y: y - model.bias, False),
    "the device of a weight": ("preprocess", lambda model, x: {"input": x.to(model.weight.device)}, True),
    "a large global": ("postprocess", lambda model, y: y @ INDEX.T, True),
}


@pytest.mark.parametrize(("step", "function", "needs_weights"), STEPS.values(), ids=STEPS)
def test_a_step_holds_the_weights_only_if_it_touches_one(step, function, needs_weights):
    pipeline = Pipeline(torch.nn.Linear(512, 512), {step: function})
    pipeline.arguments = lambda *_: {"x" if step == "preprocess" else "input": torch.ones(1, 512)}
    survey = SimpleNamespace(interface=None, calls=[SimpleNamespace(request=None, is_beyond=False)])
    expected = {"preprocess", "postprocess"} - ({step} if needs_weights else set())
    assert steps_without_weights(pipeline, survey, "cpu") == expected


def test_large_tensors_that_were_saved_on_a_gpu_load_without_one(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:7")
    torch.save(INDEX, tmp_path / "large.pt")
    torch.save(INDEX[0].clone(), tmp_path / "small.pt")
    assert torch.load(tmp_path / "large.pt", large_ones_on_host, mmap=True).equal(INDEX)
    with pytest.raises(RuntimeError, match="CUDA device"):
        torch.load(tmp_path / "small.pt", large_ones_on_host, mmap=True)
