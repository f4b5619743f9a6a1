"""A handful of Transformers' architectures, tiny: each is tuned whole, and stays in its graphs beyond the samples."""

import pytest
import torch
import transformers

from aitune_triton.runtime.specs import UNBOUNDED
from benchmarks.sweep.tasks.tiny import tiny_model
from tests.support.modules import in_graphs, tuned


def generate(model, ids):
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), min_new_tokens=3, max_new_tokens=3)


@pytest.mark.parametrize(
    ("auto_class", "architecture", "prompts_in_pytorch"),
    [
        pytest.param(transformers.AutoModelForCausalLM, "mixtral", 0, id="experts and a sliding window"),
        pytest.param(transformers.AutoModelForCausalLM, "mamba", 3, id="a state-space layer", marks=pytest.mark.models),
        pytest.param(transformers.AutoModelForSeq2SeqLM, "bart", 0, id="an encoder and a decoder"),
    ],
)
def test_generation_runs_in_graphs(auto_class, architecture, prompts_in_pytorch, tmp_path):
    torch.manual_seed(0)
    model = tiny_model(auto_class, architecture)
    samples = [torch.randint(3, 99, (1, length)) for length in (4, 7)]
    tuning = tuned(model, samples, tmp_path, steps={"run": generate}, layout="glue")
    assert tuning.left_in_pytorch == {}
    prompts = [torch.randint(3, 99, shape) for shape in ((1, 5), (3, 13), (2, 200))]
    expected = [generate(model, ids).tolist() for ids in prompts]
    with in_graphs(model, tuning) as fallbacks:
        assert [generate(model, ids).tolist() for ids in prompts] == expected
    assert len(fallbacks) == prompts_in_pytorch, fallbacks


def test_a_llama_with_padded_samples_batches_unequal_steps_and_cuts_prompts_of_any_length(tmp_path):
    def run(model, ids):
        return model.generate(input_ids=ids, attention_mask=(ids > 0).long(), min_new_tokens=3, max_new_tokens=3)

    torch.manual_seed(0)
    model = tiny_model(transformers.AutoModelForCausalLM, "llama")
    samples = [torch.tensor([[3, 4, 5, 6]]), torch.tensor([[3, 4, 5, 6, 7, 8], [0, 0, 0, 3, 4, 5]])]
    (module,) = tuned(model, samples, tmp_path, steps={"run": run}, layout="glue").modules
    assert module.graphs[0].joining.lengths
    assert [graph.chunking.most for graph in module.graphs if graph.chunking] == [UNBOUNDED]
