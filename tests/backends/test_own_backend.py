"""A backend is one class in the table, and no other file needs to know of it."""

import numpy as np
import torch
import tritonclient.grpc as triton

from aitune_triton.api.live_object import as_user_model
from aitune_triton.backends.onnxruntime import OnnxRuntime
from aitune_triton.backends.table import BACKENDS
from aitune_triton.records.options import BuildOptions, TuneOptions
from aitune_triton.server.lifetime import running_server
from aitune_triton.workflow.building import Build
from tests.support.clients import infer
from tests.support.modules import tuned
from tests.support.program_backend import Programs

_WARM_UPS = 1


def test_a_model_is_served_with_it_and_elsewhere_with_the_next_backend(tmp_path):
    table, network = (Programs(), *BACKENDS), torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh())
    tuning = TuneOptions(
        backends=("programs", "onnxruntime"), device="cpu", min_share=0, layout="glue", strategy="first"
    )
    options = BuildOptions("model", tmp_path / "repo", tmp_path, tuning, perf=False, cache=False)
    with as_user_model(network, [torch.randn(2, 4)], {}) as model:
        report = Build(options, table).run(model)
    (part,) = (model for model in report.models if model.backend == "programs")

    x = torch.randn(3, 4)
    with running_server(options.out, table=table) as server, triton.InferenceServerClient(server.url) as client:
        answer = infer(client, {"input": x.numpy()})
        assert client.get_model_config(part.name).config.backend == "programs"
    np.testing.assert_allclose(answer["output"], network(x).detach(), rtol=1e-5)
    (backup,) = (model for model in report.models if model.backend == "onnxruntime")
    assert report.validation.executions[part.name] > report.validation.executions[backup.name] == _WARM_UPS

    for file in (options.out / "model" / "1").glob("*.json"):
        file.write_text(file.read_text().replace('"machine": null', '"machine": "s390x"'))
    with running_server(options.out, table=table) as server, triton.InferenceServerClient(server.url) as client:
        answers = [infer(client, {"input": x.numpy()}) for _ in range(3)]
        assert not client.is_model_ready(part.name)
        assert client.get_inference_statistics(backup.name).model_stats[0].execution_count > _WARM_UPS
    np.testing.assert_allclose(answers[0]["output"], network(x).detach(), rtol=1e-4)


class Profiled(OnnxRuntime):
    """Takes only the sizes that it was compiled for, as TensorRT does."""

    name = "profiled"
    has_size_profiles = True


def test_beyond_a_profile_the_next_proven_backend_answers(tmp_path):
    samples = [torch.randn(2, length, 4) for length in (3, 9)]
    tuning = tuned(
        torch.nn.Linear(4, 2), samples, tmp_path, (Profiled(), OnnxRuntime()), layout="glue", strategy="first"
    )
    graphs = [(graph.files[0].backend, graph.contract.ranges[0][1]) for graph in tuning.modules[0].graphs]
    assert graphs == [("profiled", (3, 9)), ("onnxruntime", (1, 2**63 - 1))]
