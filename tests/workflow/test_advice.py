import torch

from aitune_triton.backends.table import BACKENDS
from aitune_triton.backends.target import choose_target
from aitune_triton.records.options import TuneOptions
from aitune_triton.runtime.pipeline import Pipeline
from aitune_triton.workflow.advice import early_advice


def test_bfloat16_on_a_cpu_gets_the_line_to_change():
    target = choose_target(TuneOptions(device="cpu"), BACKENDS)
    (advice,) = early_advice(Pipeline(torch.nn.Linear(2, 2).bfloat16(), {}), target)
    assert "dtype=torch.float32" in advice
    assert list(early_advice(Pipeline(torch.nn.Linear(2, 2), {}), target)) == []
