"""Runs what `package` wrote, without Docker."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import tritonclient.grpc as triton
import yaml

from aitune_triton.backends.table import BACKENDS
from aitune_triton.server.lifetime import free_ports
from aitune_triton.server.programs import tritonserver
from tests.support.clients import is_ready, wait_until
from tests.support.commands import Serving


@contextlib.contextmanager
def as_in_the_image(folder):
    """The Dockerfile's own command, in a Python that has no packages, with the embedded Triton."""
    (scratch := folder / f"image-{time.monotonic_ns()}").mkdir()
    program, ports = tritonserver(None, scratch, BACKENDS), free_ports()
    command = yaml.safe_load((folder / "deploy" / "Dockerfile").read_text().rpartition("CMD ")[2])
    assert command[:4] == ["python3", "-m", "upkeep", "tritonserver"]
    flags = [flag.replace("/models", str(folder / "deploy" / "model_repository")) for flag in command[4:]]
    for service, port in vars(ports).items():
        flags += [f"--{service}-address=127.0.0.1", f"--{service}-port={port}"]
    with (
        (scratch / "log").open("w") as log,
        subprocess.Popen(
            [sys.executable, "-S", "-E", "-B", *command[1:3], *program.command, *flags],
            cwd=folder / "deploy",
            env=os.environ | program.environment,
            stdout=log,
            stderr=log,
        ) as process,
    ):
        metrics_url = f"http://127.0.0.1:{ports.metrics}/metrics"
        try:
            with triton.InferenceServerClient(f"127.0.0.1:{ports.grpc}") as client:
                wait_until(lambda: process.poll() is not None or is_ready(client))
            yield Serving(process, f"127.0.0.1:{ports.grpc}", metrics_url, Path(log.name), http_port=ports.http)
        finally:
            process.terminate()
