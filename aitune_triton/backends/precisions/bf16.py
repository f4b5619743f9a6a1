"""bfloat16, through NVIDIA's Model Optimizer."""

import importlib
from pathlib import Path

import numpy as np

from ...errors import NotRunError
from ..conversion import ConversionJob
from ..onnx_files import save_model


def convert(job: ConversionJob) -> Path:
    """Converts a graph to bfloat16, and returns the new file."""
    try:
        autocast = importlib.import_module("modelopt.onnx.autocast")
    except ImportError:
        raise NotRunError("bf16 needs NVIDIA's Model Optimizer: pip install 'aitune-triton[modelopt]'") from None
    model = autocast.convert_to_mixed_precision(
        str(job.source),
        low_precision_type="bf16",
        keep_io_types=True,
        calibration_data=str(job.feeds[0]),
        data_max=np.inf,
    )
    return save_model(model, job.folder)
