"""The latency that the gateway adds: `python -m benchmarks.gateway`.

One client calls a trivial model that gives 384 floats a text, in alternating rounds: through the gateway, and
straight to Triton's gRPC port with a request that is built once.
"""

import http.client
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from aitune_triton.server.lifetime import LOOPBACK, free_ports, running_server

MODEL = """
import torch

api = "embeddings"

def load_model():
    return torch.nn.Linear(1, 384)

def preprocess(model, text: list[str]):
    return {"input": torch.tensor([[float(len(row))] for row in text])}

def sample_inputs():
    return [{"text": ["one", "two"]}]
"""
TEXT = "Where is my parcel?"
ROUNDS, CALLS = 5, 100
COMMAND = [sys.executable, "-m", "aitune_triton"]


def over_http(port: int, path: str, fields: dict[str, object]) -> Callable[[], None]:
    connection, body = http.client.HTTPConnection(LOOPBACK, port), json.dumps(fields).encode()

    def call() -> None:
        connection.request("POST", path, body)
        reply = connection.getresponse()
        content = reply.read()
        assert reply.status == http.client.OK, content

    return call


def over_grpc(url: str) -> Callable[[], None]:
    stub = service_pb2_grpc.GRPCInferenceServiceStub(grpc.insecure_channel(url))
    request = service_pb2.ModelInferRequest(model_name="model")
    request.inputs.add(name="text", datatype="BYTES", shape=[1, 1]).contents.bytes_contents.append(TEXT.encode())
    return lambda: stub.ModelInfer(request)


def measure(paths: dict[str, Callable[[], None]]) -> dict[str, list[float]]:
    """Returns the milliseconds of each call, less those of a first round."""
    times: dict[str, list[float]] = {name: [] for name in paths}
    for _ in range(1 + ROUNDS):
        for name, call in paths.items():
            for _ in range(CALLS):
                start = time.perf_counter()
                call()
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: taken[CALLS:] for name, taken in times.items()}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.py").write_text(MODEL)
        flags = ["--out=repo", "--backend=torch", "--device=cpu", "--no-perf"]
        subprocess.run([*COMMAND, "build", "model.py", *flags], cwd=folder, check=True, capture_output=True)
        port = free_ports().http
        with running_server(Path(folder, "repo")) as server:
            command = [*COMMAND, "gateway", f"--url={server.url}", f"--api-port={port}"]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as gateway:
                try:
                    gateway.stdout.readline()
                    embed = {"model": "model", "input": TEXT}
                    paths = {
                        "Triton's gRPC": over_grpc(server.url),
                        "/v1/embeddings, base64": over_http(
                            port, "/v1/embeddings", embed | {"encoding_format": "base64"}
                        ),
                        "/v1/embeddings, float": over_http(port, "/v1/embeddings", embed),
                        "plain JSON": over_http(port, "/v1/models/model/predict", {"text": [TEXT]}),
                    }
                    times = measure(paths)
                finally:
                    gateway.terminate()
    direct = statistics.median(times["Triton's gRPC"])
    print("| Path | Median, ms | p99, ms | Added to the median, ms |\n| --- | --- | --- | --- |")
    for name, taken in times.items():
        median, p99 = statistics.median(taken), statistics.quantiles(taken, n=100)[-1]
        print(f"| {name} | {median:.2f} | {p99:.2f} | {median - direct:.2f} |")


if __name__ == "__main__":
    main()
