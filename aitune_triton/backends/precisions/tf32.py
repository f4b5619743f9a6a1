"""TF32, which is a setting of the builder and leaves the graph as it is."""

from pathlib import Path

from ..conversion import ConversionJob


def convert(job: ConversionJob) -> Path:
    """Returns the graph unchanged."""
    return job.source
