"""The one list of backends. Everything else is handed it."""

from .base import Backend
from .onnxruntime import OnnxRuntime
from .tensorrt import TensorRT

BACKENDS: tuple[Backend, ...] = (TensorRT(), OnnxRuntime())
"""In a tie, the earlier one wins."""
