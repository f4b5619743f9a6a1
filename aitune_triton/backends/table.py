"""The one list of backends. Everything else is handed it."""

from .base import Backend
from .inductor import Inductor
from .onnxruntime import OnnxRuntime
from .openvino import OpenVino
from .tensorrt import TensorRT

BACKENDS: tuple[Backend, ...] = (TensorRT(), OnnxRuntime(), OpenVino(), Inductor())
"""In a tie, the earlier one wins."""
