"""Runs a graph's Triton model in a child process, where the embedded server's Python is not the user's.

That Python cannot import the user's ONNX Runtime or PyTorch. So `triton_model.py` passes each batch of requests to
`graph_process.py`, which runs in the user's Python.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..base import Backend


def forwarding_model_source(backend: "Backend", import_roots: Sequence[Path]) -> str:
    """Returns the `model.py` that stands in for a native backend, and forwards to this process's Python."""
    start = (
        f"import sys; sys.path += {list(map(str, import_roots))!a}; from {__name__}.graph_process import main; main()"
    )
    arguments = [
        sys.executable,
        "-X",
        "utf8",
        "-B",
        "-c",
        start,
        f"{type(backend).__module__}:{type(backend).__name__}",
    ]
    # As bytes, as Triton's Python names its files in ASCII.
    command = list(map(os.fsencode, arguments))
    return (
        f"from {__name__}.triton_model import ForwardingModel\n\n\n"
        f"class TritonPythonModel(ForwardingModel):\n    command = {command!r}\n"
    )
