"""Weights in 8 or 4 bits, in blocks, through ONNX Runtime's quantiser.

It needs no calibration. It pays where a call has few rows, as in generation, and so waits for memory.
"""

import math
from pathlib import Path

from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer
from onnxruntime.quantization.onnx_model import ONNXModel

from ...errors import AttemptFailedError
from ..conversion import ConversionJob
from ..onnx_files import read_structure, save_model
from .layers import layers_of, load_for_quantising

# A CPU then multiplies in int8, with a scale for each block of each row. In floats it is slower than fp32.
_IN_INT8 = 4
_BLOCK_SIZE = 32
"""One huge activation takes the digits of its whole block. Blocks of 128 lose three times as much, for little speed."""


def is_mostly_products(path: Path) -> bool:
    """Tells whether at most half of a graph's weights are in convolutions, which stay as they are."""
    graph = read_structure(path).graph
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    in_convolutions = sum(sizes.get(node.input[1], 0) for node in graph.node if node.op_type == "Conv")
    return 2 * in_convolutions <= sum(sizes.values())


def convert_to_8_bits(job: ConversionJob) -> Path:
    return _convert(job, bits=8)


def convert_to_4_bits(job: ConversionJob) -> Path:
    return _convert(job, bits=4)


def _convert(job: ConversionJob, bits: int) -> Path:
    """Quantises the weights of products in blocks, and returns the new file."""
    model = load_for_quantising(job.source)
    ONNXModel(model).replace_gemm_with_matmul()
    *earlier, last = layers_of(model, ["MatMul"])
    if job.last_in_float and not earlier:
        raise AttemptFailedError("it has only one layer")
    spared = [last.name] if job.last_in_float else []
    config = DefaultWeightOnlyQuantConfig(_BLOCK_SIZE, is_symmetric=True, accuracy_level=_IN_INT8, bits=bits)
    quantizer = MatMulNBitsQuantizer(model, algo_config=config, nodes_to_exclude=spared)
    quantizer.process()
    return save_model(quantizer.model.model, job.folder)
