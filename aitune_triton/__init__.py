"""Turn a PyTorch model into a tuned, validated Triton model repository.

The names in `__all__` are the Python API. The modules below this one are private.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.jobs import build, inspect
    from .api.recording import RecordingModule, wrap
    from .api.tune import load, tune
    from .errors import AituneError
    from .records.inspection import ModuleInfo
    from .runtime.accuracy_gate import AccuracyGate
    from .runtime.declared_shapes import BatchDim, DynamicDim
    from .runtime.onnx_module import OnnxModule
    from .runtime.values.refusal import RefusedError

# ONNX Runtime would send paths and error messages to its makers. It reads this as it is imported, by whichever library.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.1.0"
__all__ = [
    "AccuracyGate",
    "AituneError",
    "BatchDim",
    "DynamicDim",
    "ModuleInfo",
    "OnnxModule",
    "RecordingModule",
    "RefusedError",
    "build",
    "inspect",
    "load",
    "tune",
    "wrap",
]

# Imported on first use: `--help` must not wait for torch, and a repository holds only `runtime`.
_HOMES = {
    "AccuracyGate": ".runtime.accuracy_gate",
    "AituneError": ".errors",
    "BatchDim": ".runtime.declared_shapes",
    "DynamicDim": ".runtime.declared_shapes",
    "ModuleInfo": ".records.inspection",
    "OnnxModule": ".runtime.onnx_module",
    "RecordingModule": ".api.recording",
    "RefusedError": ".runtime.values.refusal",
    "build": ".api.jobs",
    "inspect": ".api.jobs",
    "load": ".api.tune",
    "tune": ".api.tune",
    "wrap": ".api.recording",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
