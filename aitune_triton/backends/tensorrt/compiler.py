"""TensorRT 10.12 and later: ONNX to a strongly typed plan."""

import importlib
import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from filelock import FileLock

from ...errors import AttemptFailedError
from ...host.devices import cuda_seconds, gpu_name
from ...host.files import cache_folder
from ...runtime.graphs.hardware import compute_capability
from ...runtime.graphs.lent_weights import LENT_WEIGHTS_FOLDER, WEIGHT_INPUT
from ...runtime.specs import Needs
from ..base import READS_LENT_WEIGHTS, Compiled, Job
from ..conversion import ConversionJob
from ..precisions import TF32
from ..weight_inputs import take_weights_as_inputs
from . import TensorRT
from .profiles import Profile, choose_profiles
from .runner import TensorRTRunner

_CUDA_GRAPH_GAIN = 1.1


def compile_and_try(job: Job) -> Compiled:
    """Builds a plan, calls it, and measures whether CUDA graphs make it faster."""
    trt = importlib.import_module("tensorrt")
    torch.cuda.set_device(job.device)
    built_with = {"tensorrt": trt.__version__, "gpu": str(gpu_name(job.device))}
    timing_cache = cache_folder() / "timing" / re.sub(r"\W+", "-", " ".join(built_with.values()))
    path, profiles = compile_job(trt, job, timing_cache)
    runner = TensorRTRunner(path, job.device)
    cuda_graphs = runner.cuda_graph_speedup(job.trial_feed(runner.inputs), cuda_seconds) > _CUDA_GRAPH_GAIN
    needs = Needs(gpu=compute_capability(job.device))
    reason = READS_LENT_WEIGHTS if job.takes_weights_as_inputs else None
    return Compiled(path, runner.inputs, runner.outputs, profiles, cuda_graphs, built_with, needs, reason)


def compile_job(trt: ModuleType, job: Job, timing_cache: Path) -> tuple[Path, int]:
    """Returns the plan, and its number of profiles. This part needs no GPU if `trt` needs none."""
    source = job.source
    if job.conversion:
        source = job.conversion.apply(ConversionJob(source, job.folder / "converted", job.feeds, symmetric=True))
    profiles = choose_profiles(job.shapes)
    allows_tf32 = job.conversion is not None and job.conversion.precision == TF32
    path = job.folder / "plan" / TensorRT.file_name
    path.parent.mkdir(parents=True)
    if job.takes_weights_as_inputs:
        source = take_weights_as_inputs(source, job.folder / "lent", job.device)
        if (weights := source.with_name(LENT_WEIGHTS_FOLDER)).exists():
            weights.rename(path.with_name(LENT_WEIGHTS_FOLDER))
    path.write_bytes(_compile(trt, source, profiles, timing_cache, allows_tf32))
    return path, len(profiles)


def _compile(trt: Any, source: Path, profiles: Sequence[Profile], timing_cache: Path, allows_tf32: bool) -> Any:
    """Parses an ONNX file and returns the serialised plan. Timings of kernels are kept from build to build."""
    errors: list[str] = []

    class Logger(trt.ILogger):  # type: ignore[misc]
        """Keeps the errors, for the report."""

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message)

    logger = Logger()
    trt.init_libnvinfer_plugins(logger, "")  # The parser maps some operators to plugins.
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(source)):  # By path, so that it finds external weights.
        reasons = [str(parser.get_error(index)) for index in range(parser.num_errors)] or errors
        raise AttemptFailedError(f"TensorRT cannot parse the graph: {' '.join(reasons[:2])}")
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    inputs = [tensor for tensor in inputs if not tensor.name.startswith(WEIGHT_INPUT)]  # Their shapes are fixed.
    if shape_input := next((tensor.name for tensor in inputs if tensor.is_shape_tensor), None):
        raise AttemptFailedError(f"the value of {shape_input!r} sets a size, which these plans do not support")
    config = builder.create_builder_config()
    if not allows_tf32:  # It is on by default. fp32 has to mean fp32, and TF32 competes under its own tolerance.
        config.clear_flag(trt.BuilderFlag.TF32)
    for profile in profiles:
        optimization = builder.create_optimization_profile()
        for tensor in inputs:
            optimization.set_shape(tensor.name, *(shapes[tensor.name] for shapes in profile))
        config.add_optimization_profile(optimization)
    timing_cache.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{timing_cache}.lock"):
        known = timing_cache.read_bytes() if timing_cache.exists() else b""
    timings = config.create_timing_cache(known) or config.create_timing_cache(b"")
    config.set_timing_cache(timings, False)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise AttemptFailedError(f"TensorRT cannot build the graph: {' '.join(errors[:2])}")
    with FileLock(f"{timing_cache}.lock"):
        timing_cache.write_bytes(config.get_timing_cache().serialize())
    return plan
