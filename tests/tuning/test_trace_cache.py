import os

import torch

from aitune_triton.export.passes.non_finite import rests_on_lows, roughly
from aitune_triton.records.manifest import read_versions
from tests.support.commands import build, read_report, without_validation

SOURCE = """
GAIN = {gain}

class Net(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv1d(3, 5, 1), nn.BatchNorm1d(5), nn.Linear(5, 7)
        self.slope = slope
    def forward(self, input):
        return self.head(nn.functional.leaky_relu(self.norm(self.conv(input)), self.slope).mean(2)) * GAIN {tail}

def load_model():
    net = Net({slope})
    net.load_state_dict(torch.load("weights.pt"), strict=False)
    return net.eval()

def sample_inputs(): return [torch.randn(2, 3, 4)]
"""


TRACED = 77


def stop_at_a_trace():
    from aitune_triton.tuning import tracing

    tracing.trace_module = lambda *_: os._exit(TRACED)


def test_another_checkpoint_needs_no_trace(tmp_path):
    def built(bias, *prepare, gain=1, slope=0.25, tail=""):
        weights = {"head.bias": torch.arange(7.0) * bias, "norm.running_var": torch.full((5,), bias + 1.0)}
        torch.save(weights, tmp_path / "weights.pt")
        source = SOURCE.format(gain=gain, slope=slope, tail=tail)
        return build(tmp_path, source, prepare=[without_validation, *prepare])

    built(0).ok()  # Its graph has no bias of zeros, and has folded the norm into the convolution.
    (first,) = read_versions(tmp_path / "repo" / "model")
    built(2, stop_at_a_trace).ok()
    assert [attempt["status"] for attempt in read_report(tmp_path)["attempts"]] == ["chosen"]
    (second,) = read_versions(tmp_path / "repo" / "model")
    assert (first.weights_digest != second.weights_digest, second.weights_origins) == (True, ("weights.pt",))
    # Each of these is within the tolerance, so no proof would notice a stale trace.
    for change in ({"slope": 0.2500001}, {"gain": 1.000001}, {"tail": "+ 1e-8"}):
        assert built(2, stop_at_a_trace, **change).code == TRACED


def test_a_trace_that_relies_on_the_sign_of_a_weight_holds_for_no_other():
    def relies(forward):
        layer = torch.nn.LayerNorm(4)
        layer.forward = lambda x: forward(x, layer.weight)
        graph = torch.export.export(layer, (torch.ones(2, 4),)).graph
        weight = graph.find_nodes(op="placeholder")[0]
        return rests_on_lows({weight: layer.weight}, {weight: roughly(layer.weight)})

    assert relies(lambda x, weight: x * weight.sqrt())
    assert not relies(lambda x, weight: x * weight)
