"""Finds what a user should hear in the first seconds of a build, and not after waiting for it."""

from collections.abc import Iterator

import torch

from ..backends.precisions import roughness
from ..backends.target import Target
from ..export.torch_compat import NEWEST_TESTED
from ..runtime.pipeline import Pipeline
from ..runtime.values.dtypes import own_precision


def early_advice(pipeline: Pipeline, target: Target) -> Iterator[str]:
    """Yields the warnings that need no tuning to find.

    They cover fp16 weights on a CPU, a model on another device, the backends' own advice, and an untested PyTorch.
    """
    if not target.backends:
        return
    tops = [found.module for found in pipeline.modules.values() if found.parent is None]
    precision = max(map(own_precision, tops), key=roughness)
    if target.device == "cpu" and precision == "fp16":
        yield (
            "The weights are in fp16, which a CPU runs slowly. "
            "In load_model(), write from_pretrained(..., dtype=torch.float32), or call .float() on the model."
        )
    places = {str(weight.device) for module in tops for weight in module.parameters()}
    if target.device != "cpu" and places and target.device not in places:
        where = "the CPU" if places == {"cpu"} else ", ".join(sorted(places))
        yield f"The graphs will run on {target.device}, but the model is on {where}. Move it in load_model()."
    for backend in target.backends:
        yield from backend.early_advice(target.device, target.release)
    if tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST_TESTED:
        tested = "{}.{}".format(*NEWEST_TESTED)
        yield f"PyTorch {torch.__version__} is newer than {tested}, the newest tested. Answers are still checked."
