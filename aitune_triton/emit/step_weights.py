"""Finds the steps of an ensemble that never touch the weights, and so need no copy of them on the GPU."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..records.survey import Survey
from ..runtime.graphs.gpu_settings import is_large
from ..runtime.pipeline import Pipeline
from ..runtime.specs import Role


class _WeightWatch(TorchFunctionMode):
    """Notices a large tensor that the step was not given and did not make. Asking for its device counts too."""

    def __init__(self, given: Any, device_type: str) -> None:
        super().__init__()
        self.was_touched = False
        self._device_type = device_type
        self._own = set(self._large_storages(given))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        self.was_touched |= not self._own.issuperset(self._large_storages((args, kwargs)))
        result = func(*args, **(kwargs or {}))
        self._own.update(self._large_storages(result))
        return result

    def _large_storages(self, value: Any) -> Iterator[int]:
        for leaf in tree_leaves(value):
            is_dense = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
            if is_dense and leaf.device.type == self._device_type and is_large(leaf.untyped_storage()):
                yield leaf.untyped_storage().data_ptr()


def steps_without_weights(pipeline: Pipeline, survey: Survey, device_type: str = "cuda") -> set[Role]:
    roles = {Role.PREPROCESS, Role.POSTPROCESS}

    def watched(role: Role, step: Callable[[Any], Any], given: Any) -> Any:
        with _WeightWatch(given, device_type) as watch:
            result = step(given)
        if watch.was_touched:
            roles.discard(role)
        return result

    with torch.no_grad():
        for call in (call for call in survey.calls if not call.is_beyond):
            inputs = watched(Role.PREPROCESS, pipeline.preprocess, pipeline.arguments(call.request, survey.interface))
            watched(Role.POSTPROCESS, pipeline.postprocess, pipeline.run(inputs))
    return roles
