"""What only a GPU can show. They need no test framework, so that `make gpu-check` runs wherever the package does."""

import functools
import importlib.util

import numpy as np
import torch
from tritonclient.utils import InferenceServerException

import aitune_triton
from aitune_triton.backends.table import BACKENDS
from aitune_triton.runtime.graphs.gpu_settings import without_tf32
from tests.support import networks
from tests.support.clients import connected, infer
from tests.support.commands import build, read_report, run

TOKENS = """
def load_model(): return nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64)).to({device!r})
def sample_inputs(): return [torch.randint(50, (2, length), device={device!r}) for length in (4, 9)]
"""


class SkippedError(Exception):
    """This machine lacks what the message names."""


def require(name, device):
    for backend in BACKENDS:
        if backend.name == name and (reason := backend.why_unavailable(device)):
            raise SkippedError(f"{backend.title}: {reason}")


def placed(network, device):
    module, calls = network()
    return module.to(device), [tuple(tensor.to(device) for tensor in call) for call in calls]


def inspection_and_recording(device, folder):
    module, calls = placed(networks.transformer, device)
    (root,) = aitune_triton.inspect(module, calls).get_modules()
    assert root.total_execution_time > 0
    aitune_triton.wrap(module, [root])(*calls[0])
    (sample,) = aitune_triton.RecordingModule.of(module).samples()
    torch.testing.assert_close(tuple(sample.values()), calls[0])


def runner(backend, network, device, folder):
    """Its answers are PyTorch's, and on the same device."""
    require(backend, device)
    module, calls = placed(network, device)
    with torch.no_grad(), without_tf32():
        expected = [module(*call) for call in calls]
    wrapped = aitune_triton.wrap(module, [""])
    result = aitune_triton.tune(wrapped, calls, backends=backend, precisions="fp32", device=device)
    assert result.tuned == {"": f"{backend} fp32"}, result
    assert device == "cpu" or any(a.candidate == "torch fp16" and a.speedup for a in result.attempts), result
    torch.testing.assert_close([module(*call) for call in calls], expected, rtol=1e-3, atol=1e-4)


def lower_precisions(backend, precisions, device, folder):
    require(backend, device)
    if "bf16" in precisions and not importlib.util.find_spec("modelopt"):
        raise SkippedError("the modelopt extra is not installed")
    module, calls = placed(networks.cnn, device)
    wrapped = aitune_triton.wrap(module, [""])
    result = aitune_triton.tune(wrapped, calls, backends=backend, precisions=precisions, device=device)
    right = {attempt.candidate for attempt in result.attempts if attempt.status in ("passed", "chosen")}
    assert right >= {f"{backend} {precision}" for precision in precisions}, result


def served(flags, device, folder):
    """A build, and then a token that is out of range, which must not cost the next request its answer."""
    require(flags[-1].removeprefix("--backend="), device)
    source = TOKENS.format(device=device)
    build(folder, source, *flags, f"--device={device}", "--no-perf", "--min-share=0", "--no-cache", base=()).ok()
    assert all(read_report(folder)["validation"]["executions"].values())
    with connected(folder / "repo") as client:
        try:
            answer = infer(client, {"input": np.array([[1, 50, 2, 3]])})
        except InferenceServerException:
            run("verify", folder / "repo", "--url", client.server.url).ok()
        else:
            raise AssertionError(f"a token out of range was answered: {answer}")


def second_gpu(device, folder):
    if torch.cuda.device_count() < 2:
        raise SkippedError("there is no second GPU")
    served(["--layout=glue", "--backend=onnxruntime"], "cuda:1", folder)


# The likeliest to matter come first, as the time may run out.
CHECKS = {
    "inspection and recording": inspection_and_recording,
    **{
        f"{backend} runs a {network.__name__}": functools.partial(runner, backend, network)
        for backend in ("onnxruntime", "tensorrt")
        for network in (networks.cnn, networks.transformer)
    },
    **{
        f"{backend} served in {layout}": functools.partial(served, [f"--layout={layout}", f"--backend={backend}"])
        for backend, layout in (("onnxruntime", "ensemble"), ("tensorrt", "ensemble"), ("tensorrt", "glue"))
    },
    "onnxruntime or pytorch served, whichever is faster": functools.partial(
        served, ["--backend=torch", "--backend=onnxruntime"]
    ),
    "pytorch served": functools.partial(served, ["--backend=torch"]),
    "inductor runs a transformer": functools.partial(runner, "inductor", networks.transformer),
    "inductor served in glue": functools.partial(served, ["--layout=glue", "--backend=inductor"]),
    "onnxruntime in fp16": functools.partial(lower_precisions, "onnxruntime", ["fp16"]),
    "tensorrt in tf32 and fp16": functools.partial(lower_precisions, "tensorrt", ["tf32", "fp16"]),
    "tensorrt in bf16": functools.partial(lower_precisions, "tensorrt", ["bf16"]),
    "the second gpu": second_gpu,
}
