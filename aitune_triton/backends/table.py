"""The one list of backends. Everything else is handed it."""

from .base import Backend
from .inductor import Inductor
from .onnxruntime import OnnxRuntime
from .tensorrt import TensorRT

BACKENDS: tuple[Backend, ...] = (TensorRT(), OnnxRuntime(), Inductor())
"""In a tie, the earlier one wins."""
