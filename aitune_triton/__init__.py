"""Turn a PyTorch model into a tuned, validated Triton model repository."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .runtime.declared_shapes import BatchDim, DynamicDim
    from .runtime.onnx_module import OnnxModule

__version__ = "0.1.0"
__all__ = ["BatchDim", "DynamicDim", "OnnxModule"]

# Imported on first use: `--help` must not wait for torch, and a repository holds only `runtime`.
_HOMES = {
    "BatchDim": ".runtime.declared_shapes",
    "DynamicDim": ".runtime.declared_shapes",
    "OnnxModule": ".runtime.onnx_module",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
