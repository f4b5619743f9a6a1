"""Talks to a served repository, and to the same `model.py` in PyTorch."""

import contextlib
import importlib.util
import re
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from aitune_triton.checks.comparison import compare
from aitune_triton.records.manifest import read_versions
from aitune_triton.records.stored_calls import SEED
from aitune_triton.records.tolerance import Tolerance
from aitune_triton.runtime.pipeline import Pipeline, seed_everything
from aitune_triton.runtime.values.class_names import ClassTable
from aitune_triton.runtime.values.discovery import find_modules
from aitune_triton.runtime.values.leaves import kind_of, result_arrays, split, to_array
from aitune_triton.runtime.worker.user_source import steps_of
from aitune_triton.server.lifetime import running_server


def infer(client, arrays, model="model", **options):
    """Sends the arrays exactly as they are."""
    inputs = [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
    reply = client.infer(model, inputs, **options)
    return {output.name: reply.as_numpy(output.name) for output in reply.get_response().outputs}


def texts(*rows):
    return np.array([[row.encode() if isinstance(row, str) else row] for row in rows], dtype=object)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.05)


def is_ready(client):
    with contextlib.suppress(InferenceServerException):
        return client.is_server_ready()
    return False


def counted(metrics_url, pattern):
    """The sum of the series that start so."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(metrics_url) as reply:
        return sum(map(float, re.findall(rf"^{pattern}.* (\S+)$", reply.read().decode(), re.MULTILINE)))


def scale_of(client, model="model", **options):
    """What a `linear` model multiplies by."""
    return infer(client, {"input": np.ones((1, 4), "f")}, model, **options)["output"][0, 0]


@contextlib.contextmanager
def connected(repository, flags=()):
    with running_server(repository, flags=flags) as server, triton.InferenceServerClient(server.url) as client:
        client.server = server
        yield client


def import_file(path):
    spec = importlib.util.spec_from_file_location(f"reference_{path.parent.name}_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    seed_everything(SEED)  # As the build does, so that both draw the same weights.
    spec.loader.exec_module(module)
    return module


def eager_pipeline(module):
    model = module.load_model()
    for found in find_modules(model).values():
        found.module.eval()
    return Pipeline(model, steps_of(module))


def as_request(call):
    leaves = {name: leaf for key, value in call.items() for name, leaf in split(value, key, ClassTable())[1].items()}
    return {name: to_array(leaf, kind_of(leaf), name) for name, leaf in leaves.items()}


def assert_serves(client, repository, pipeline, requests, name="model"):
    """Checks that `requests` get PyTorch's answers, alone and in a crowd. Returns the models that ran."""
    (manifest,) = read_versions(repository / name)
    entry = client.server.entry(manifest)

    def expect(call):
        request = as_request(call)
        seed_everything(SEED)
        with torch.no_grad():
            return request, result_arrays(pipeline(call), manifest.interface.outputs)

    def check(pair):
        request, expected = pair
        actual = entry.send(client, request)
        assert actual.keys() == expected.keys()
        for field in (field for field in manifest.interface.outputs if field.name in expected):
            want, got = expected[field.name], actual[field.name]
            assert got.dtype == want.dtype
            assert got.shape in (want.shape, (*want.shape, 1))
            if field.kind == "json":
                assert not compare({"": want}, {"": got.reshape(want.shape)}, Tolerance(1e-3, 1e-4), [""]).problem
            elif want.dtype.kind == "f":
                np.testing.assert_allclose(got.reshape(want.shape), want, rtol=1e-3, atol=1e-4)
            else:
                assert got.reshape(want.shape).tolist() == want.tolist()

    before = entry.statistics(client)
    pairs = list(map(expect, requests))
    for pair in pairs:
        check(pair)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, pairs * 3))
    after = entry.statistics(client)
    return [model for model in after if after[model].inference_count > before[model].inference_count]
