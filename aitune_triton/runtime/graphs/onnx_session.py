"""Opens ONNX Runtime sessions. It does not import torch, which a model that only runs a graph does not need."""

import contextlib
import ctypes
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from ..specs import Port
from ..values.dtypes import FROM_ONNX
from ..values.wire import Array, Arrays

ONNX_BFLOAT16 = 16
"""Its number among ONNX's element types. NumPy has no such type to name it by."""

CUDA_PROVIDER = "CUDAExecutionProvider"
CUDA_OPTIONS = {"use_tf32": "0"}
"""It is on by default, and fp32 has to mean fp32."""

_LARGE_BYTES = 32 << 20
_LONG_SECONDS = 0.5


def has_cuda_provider() -> bool:
    return CUDA_PROVIDER in onnxruntime.get_available_providers()


def open_session(
    path: Path, gpu: int | None = None, threads: int = 0, options: Any | None = None, cuda_stream: int | None = None
) -> Any:
    """Opens a file on the CPU or on that GPU, where it runs on a stream of its own unless it is given one."""
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Failures arrive as exceptions.
    if os.environ.get("OMP_WAIT_POLICY") == "PASSIVE":  # One switch for PyTorch's threads and these.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if gpu is None:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    if not has_cuda_provider():
        raise RuntimeError("this onnxruntime has no CUDA provider; replace it with onnxruntime-gpu")
    onnxruntime.preload_dlls()  # CUDA and cuDNN from wheels are on no library path.
    stream_options = {"user_compute_stream": str(cuda_stream)} if cuda_stream else {}
    provider = (CUDA_PROVIDER, {"device_id": str(gpu), **CUDA_OPTIONS, **stream_options})
    session = onnxruntime.InferenceSession(str(path), options, providers=[provider])
    if CUDA_PROVIDER not in session.get_providers():
        raise RuntimeError("ONNX Runtime could not start its CUDA provider; check its CUDA and cuDNN libraries")
    session.disable_fallback()
    return session


class ThriftySession:
    """Runs a session, and gives back the memory that a large call has made it take. Its arena would keep that for good.

    While large calls follow each other, the memory is kept, as getting it again would slow each of them.
    """

    def __init__(self, session: Any) -> None:
        self._session = session
        self._is_on_cpu = CUDA_PROVIDER not in session.get_providers()
        self._large_calls_in_a_row = 0

    def run(self, names: Sequence[str], feed: Arrays) -> list[Array]:
        start = time.monotonic()
        outputs: list[Array] = self._session.run(names, feed)
        # What a graph needs inside is not known, but it takes time to fill.
        is_long = time.monotonic() - start > _LONG_SECONDS
        if is_long or sum(array.nbytes for array in (*feed.values(), *outputs)) > _LARGE_BYTES:
            self._large_calls_in_a_row += 1
            if self._large_calls_in_a_row == 1:
                self._shrink(names, feed)
        elif self._large_calls_in_a_row:
            self._large_calls_in_a_row = 0
            self._shrink(names, feed)
        return outputs

    def _shrink(self, names: Sequence[str], feed: Arrays) -> None:
        """Starts a run that is stopped before its first node, as only the end of a run can shrink the arena."""
        if not self._is_on_cpu:
            return
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        options.terminate = True
        options.log_severity_level = 4
        with contextlib.suppress(Fail):
            self._session.run(names, feed, options)


def session_ports(session: Any) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """Returns the inputs and outputs of a live session, which are those that Triton's native backend sees."""

    def port(value: Any) -> Port:
        shape = tuple(size if isinstance(size, int) else -1 for size in value.shape)
        return Port(value.name, FROM_ONNX.get(value.type, value.type), shape)

    return tuple(map(port, session.get_inputs())), tuple(map(port, session.get_outputs()))


def run_with_bfloat16(session: Any, names: Sequence[str], feed: Arrays, two_bytes: np.dtype[Any]) -> list[Array]:
    """Runs a session on arrays of which those of dtype `two_bytes` hold bfloat16."""
    value = onnxruntime.OrtValue
    arrays = {name: np.require(array, requirements="C") for name, array in feed.items()}
    inputs = {
        name: value.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), ONNX_BFLOAT16)
        if array.dtype == two_bytes
        else value.ortvalue_from_numpy(array)
        for name, array in arrays.items()
    }

    def as_array(output: Any) -> Array:
        if output.element_type() != ONNX_BFLOAT16:
            return np.asarray(output.numpy())
        content = ctypes.string_at(output.data_ptr(), 2 * int(np.prod(output.shape())))
        return np.frombuffer(content, two_bytes).reshape(output.shape())

    return list(map(as_array, session.run_with_ort_values(list(names), inputs)))
