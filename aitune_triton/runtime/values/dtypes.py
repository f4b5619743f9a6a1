"""The one table of element types. Everywhere else a dtype is its name in PyTorch, or "bytes"."""

import functools
from typing import Any, NamedTuple


class DType(NamedTuple):
    """The names of one element type: in Triton's protocol, in a config and in ONNX Runtime."""

    wire: str
    config: str
    onnx: str


DTYPES = {
    "bool": DType("BOOL", "TYPE_BOOL", "tensor(bool)"),
    **{
        name: DType(name.upper(), f"TYPE_{name.upper()}", f"tensor({name})")
        for name in ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
    },
    "float16": DType("FP16", "TYPE_FP16", "tensor(float16)"),
    "bfloat16": DType("BF16", "TYPE_BF16", "tensor(bfloat16)"),
    "float32": DType("FP32", "TYPE_FP32", "tensor(float)"),
    "float64": DType("FP64", "TYPE_FP64", "tensor(double)"),
    "bytes": DType("BYTES", "TYPE_STRING", "tensor(string)"),
}
FROM_ONNX = {dtype.onnx: name for name, dtype in DTYPES.items()}


@functools.cache
def dtype_name(dtype: object) -> str:
    """Returns the name of a torch or NumPy dtype."""
    name = str(dtype).removeprefix("torch.")
    return "bytes" if name == "object" else name


def own_precision(module: Any) -> str:
    """Returns the lowest precision among a module's weights."""
    dtypes = {dtype_name(parameter.dtype) for parameter in module.parameters()}
    return "bf16" if "bfloat16" in dtypes else "fp16" if "float16" in dtypes else "fp32"
