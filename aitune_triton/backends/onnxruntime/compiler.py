"""Converts an ONNX file if asked to, and shows that ONNX Runtime loads and runs it."""

from pathlib import Path

import numpy as np

from ...runtime.graphs.onnx_session import open_session, session_ports
from ...runtime.values.device_names import gpu_index
from ..base import READS_LENT_WEIGHTS, Compiled, Job
from ..conversion import ConversionJob
from ..precisions import FULL_PRECISION


def compile_job(job: Job) -> Compiled:
    path = _prepared(job)
    if job.takes_weights_as_inputs:
        return _with_lent_weights(path, job)
    shared = None
    if job.device == "cpu" and job.is_large:  # A build holds several graphs of a module open at once.
        from .packing import pack_into  # Its imports take longer than most jobs.

        shared, session = pack_into(path, job.store)
    else:
        session = open_session(path, gpu_index(job.device))
    inputs, outputs = session_ports(session)
    if all(port.dtype != "bfloat16" for port in (*inputs, *outputs)):  # NumPy has no such type.
        with np.load(job.feeds[0]) as feed:
            session.run(None, {port.name: feed[port.name] for port in inputs})
    return Compiled(path, inputs, outputs, shared=shared)


def _with_lent_weights(source: Path, job: Job) -> Compiled:
    """Writes the graph so that it takes its weights as inputs, and calls it once."""
    from ...runtime.graphs.onnx_runner import OnnxRunner  # These import PyTorch, which takes longer than most jobs.
    from ..weight_inputs import take_weights_as_inputs

    path = take_weights_as_inputs(source, job.folder.with_name(f"{job.folder.name}-lent"), job.device)
    runner = OnnxRunner(path, job.device)
    runner(job.trial_feed(runner.inputs))
    return Compiled(path, runner.inputs, runner.outputs, why_only_in_glue=READS_LENT_WEIGHTS)


def _prepared(job: Job) -> Path:
    """Applies the job's conversion, and the rewrites for long sequences."""

    def rewrite(path: Path) -> Path:
        cache_outputs = job.cache_outputs if job.device == "cpu" else ()
        if not (job.may_be_long or cache_outputs):
            return path
        from .long_sequences import rewrite_for_long_sequences  # Its imports take longer than most jobs.

        return rewrite_for_long_sequences(path, job.store, job.may_be_long, cache_outputs)

    if job.conversion is None:
        return rewrite(job.source)
    if job.conversion.precision == FULL_PRECISION:
        # The fusions come second, as they would hide attention in a kernel that copies the cache and all the scores.
        return job.conversion.apply(ConversionJob(rewrite(job.source), job.folder, job.feeds))
    return rewrite(job.conversion.apply(ConversionJob(job.source, job.folder, job.feeds)))
