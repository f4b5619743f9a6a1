import torch

from aitune_triton.host.files import cache_folder
from tests.support.clients import connected, scale_of
from tests.support.commands import build, linear, read_report, without_validation

SOURCE = """
from neighbour import FACTOR

class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.load("weight.pt"))
    def forward(self, input):
        return input * self.weight * FACTOR

def load_model(): return Scale().eval()
def sample_inputs(): return [torch.ones(2, 4)]
"""


def test_a_new_postprocess_or_a_damaged_entry(tmp_path):
    def tunes(factor):
        said = build(tmp_path, linear(3, width=6) + f"def postprocess(model, y): return y * {factor}").ok().said
        return "It agrees with PyTorch" in said

    assert tunes(1)
    with (tmp_path / "repo" / "model" / "config.pbtxt").open("a") as config:
        config.write("# an operator was here\n")
    assert not tunes(2)
    assert "model/config.pbtxt had been edited, and was overwritten." in read_report(tmp_path)["warnings"][0]
    for graph in (cache_folder() / "tuning").rglob("*.onnx"):
        graph.write_bytes(graph.read_bytes()[:50])
    assert tunes(2)


def test_only_an_unchanged_rebuild_reuses_its_graphs(tmp_path):
    def tunes(weight, factor, *flags):
        torch.save(torch.tensor(float(weight)), tmp_path / "weight.pt")
        (tmp_path / "neighbour.py").write_text(f"FACTOR = {factor}")
        said = build(tmp_path, SOURCE, *flags, prepare=[without_validation]).ok().said
        with connected(tmp_path / "repo") as client:
            assert scale_of(client) == weight * factor
        return "It agrees with PyTorch" in said

    assert tunes(2, 1)
    assert not tunes(2, 1)
    assert tunes(2, 1, "--no-cache")
    assert tunes(3, 1)
    assert tunes(3, 5)
