"""Judges generation in 16 bits by each step's logits, as its tokens need not be PyTorch's.

With so few bits, the best two tokens are often as good as equal. Another kernel then picks the other one, as PyTorch
itself does at another batch size, and the rest of the text differs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..checks.comparison import compare
from ..records.tolerance import Tolerance
from ..runtime.graphs.proxy import Proxy
from ..runtime.specs import Node
from ..runtime.values.calls import flatten_call, rebuild_call, unread_arguments
from ..runtime.values.tree import Flattener
from ..runtime.values.wire import Arrays
from .replay import as_array


class CheckedProxy(Proxy):
    """A proxy that also gives each call to PyTorch, and notes where the result or the cache is not within tolerance."""

    def __init__(self, *arguments: Any, tolerance: Tolerance, problems: list[str]) -> None:
        super().__init__(*arguments)
        self._tolerance = tolerance
        self._problems = problems

    def through_graph(self, arguments: Mapping[str, Any]) -> Any:
        call = flatten_call(arguments, self._classes, self._unread)
        tensors = [tensor.clone() for tensor in call.parts.tensors]
        copy = rebuild_call(call.signature, tensors, call.parts.numbers, self._classes)
        result = super().through_graph(arguments)
        with torch.no_grad():
            in_pytorch = self.binder.call(self.original, copy)
        unread = {name for name, _ in unread_arguments(call.signature)}
        names = [name for name in arguments if name not in unread]
        structure, expected = self._observe(in_pytorch, copy, names)
        graph_structure, actual = self._observe(result, arguments, names)
        if structure != graph_structure:
            self._problems.append("the result has another structure than PyTorch's")
        elif problem := compare(expected, actual, self._tolerance, inner=True).problem:
            self._problems.append(problem)
        return result

    def _observe(self, result: Any, arguments: Mapping[str, Any], names: Sequence[str]) -> tuple[list[Node], Arrays]:
        """Takes apart all that the caller of a module can see after the call."""
        parts = Flattener(self._classes, share_tensors=False)
        structure = [parts.visit(result, "result"), *(parts.visit(arguments[name], name) for name in names)]
        return structure, dict(zip(parts.tensor_paths, map(as_array, parts.tensors), strict=True))
