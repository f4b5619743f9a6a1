"""A decoder's ONNX graphs as they are made for a GPU, where they read PyTorch's weights. The CPU runs them here."""

import copy
import math
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from aitune_triton.backends.base import Job
from aitune_triton.backends.onnxruntime import OnnxRuntime
from aitune_triton.backends.weight_inputs import take_weights_as_inputs
from aitune_triton.runtime.graphs.lent_weights import lending
from aitune_triton.runtime.graphs.onnx_runner import OnnxRunner
from aitune_triton.runtime.state.cells import MAX_COMPARED_ITEMS
from aitune_triton.runtime.worker.bundle import SAVED_FILE
from aitune_triton.runtime.worker.tally import Metric
from aitune_triton.tuning import proof
from tests.support.in_process import tuned_worker

pytestmark = pytest.mark.xdist_group("weight inputs")


def generate(model, prompt):
    mask = torch.ones_like(prompt)
    return model.generate(prompt, attention_mask=mask, max_new_tokens=4, do_sample=False, eos_token_id=None)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"vocab_size": 90, "hidden_size": 80, "intermediate_size": 96, "max_position_embeddings": 32}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=True, **sizes)
    model, samples = LlamaForCausalLM(config).eval(), [torch.randint(3, 90, (1, length)) for length in (3, 6)]
    tuned, folder = copy.deepcopy(model), tmp_path_factory.mktemp("lent")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(proof, "run_in_child", lambda compile, job, seconds: compile(job))
        patch.setattr(Job, "takes_weights_as_inputs", True)
        with tuned_worker(tuned, samples, generate, folder, "onnxruntime", max_batch_size=2, max_depth=0) as worker:
            patch.undo()
            yield model, tuned, worker


def test_graphs_that_take_their_weights_as_inputs_give_pytorchs_tokens(served):
    model, _, worker = served
    prompts = [torch.randint(3, 90, (1, length)) for length in (4, 7)]
    for prompt, answer in zip(prompts, worker.ask(*({"prompt": p.numpy()} for p in prompts)), strict=True):
        np.testing.assert_array_equal(answer["output"], generate(model, prompt))
    assert worker.counted(Metric.MODULE_CALLS, route="pytorch") == 0


def test_every_graph_reads_the_modules_own_memory_and_holds_no_matrix(served):
    _, tuned, worker = served
    assert len(worker.tuning.files) > 1
    for file in worker.tuning.files:
        with lending(tuned):
            bound = OnnxRunner(file.path)._bound._weights
        assert {weight.data_ptr() for weight in bound} == {w.data_ptr() for w in tuned.parameters() if w.ndim == 2}
        assert max(math.prod(tensor.dims) for tensor in onnx.load(file.path).graph.initializer) <= MAX_COMPARED_ITEMS
        assert file.why_only_in_glue


def test_onnx_runtime_does_not_copy_a_weight_to_transpose_it(served, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(served[2].tuning.files[0].path, options)
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    readers = {node.op_type for node in nodes if any(name.startswith("weight.") for name in node.input)}
    assert "FusedMatMul" in readers
    assert "Transpose" not in readers


def test_a_glues_folder_has_each_weight_once_for_when_none_is_lent(served, tmp_path):
    _, tuned, worker = served
    torch.save(tuned.state_dict(), tmp_path / SAVED_FILE.name)
    graphs = {f"{number}.onnx": file.path for number, file in enumerate(worker.tuning.files)}
    OnnxRuntime().write_for_glue(graphs, tmp_path, "cuda:0")
    first, *others = (OnnxRunner(tmp_path / name) for name in graphs)
    addresses = [{weight.data_ptr() for weight in runner._bound._weights} for runner in (first, *others)]
    assert all(each == addresses[0] for each in addresses)
    assert len(addresses[0]) == len(list((tmp_path / "lent-weights").iterdir())) == 8


def test_only_a_decoder_or_a_large_module_in_a_glue_on_a_gpu_does_so(tmp_path):
    plain = Job(tmp_path / "model.onnx", (), (), tmp_path, tmp_path, "cuda:0", None, (), (), runs_beside_module=True)
    decoder = replace(plain, cache_outputs=["output.1"])
    assert decoder.takes_weights_as_inputs
    others = [plain, replace(decoder, device="cpu"), replace(decoder, runs_beside_module=False)]
    assert not any(job.takes_weights_as_inputs for job in others)
    large = replace(plain, source_bytes=1 << 30)
    assert large.takes_weights_as_inputs
    assert not replace(large, may_be_ensemble_step=True).takes_weights_as_inputs


def test_a_graph_keeps_its_vectors_though_they_lay_in_the_file_of_its_matrices(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 20]>
        layer (float[1, 1024] x) => (float[1, 1024] y) { product = MatMul(x, matrix)  y = Add(product, bias) }"""
    model, matrix, bias = onnx.parser.parse_model(text), torch.randn(1024, 1024), torch.randn(1024)
    for name, weight in (("matrix", matrix), ("bias", bias)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight.numpy(), name))
    onnx.save(model, source := tmp_path / "model.onnx", save_as_external_data=True)

    runner = OnnxRunner(take_weights_as_inputs(source, tmp_path / "lent", "cpu"))

    torch.testing.assert_close(runner({"x": torch.eye(1, 1024)})["y"][0], matrix[0] + bias)
