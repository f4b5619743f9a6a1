"""Converts an ONNX file if asked to, and shows that ONNX Runtime loads and runs it."""

import numpy as np

from ...runtime.graphs.onnx_session import open_session, session_ports
from ...runtime.values.device_names import gpu_index
from ..base import Compiled, Job
from ..conversion import ConversionJob


def compile_job(job: Job) -> Compiled:
    path = job.conversion.apply(ConversionJob(job.source, job.folder, job.feeds)) if job.conversion else job.source
    session = open_session(path, gpu_index(job.device))
    inputs, outputs = session_ports(session)
    if all(port.dtype != "bfloat16" for port in (*inputs, *outputs)):  # NumPy has no such type.
        with np.load(job.feeds[0]) as feed:
            session.run(None, {port.name: feed[port.name] for port in inputs})
    return Compiled(path, inputs, outputs)
