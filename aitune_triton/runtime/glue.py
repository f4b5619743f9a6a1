"""The glue model: the user's own code, with each tuned module's `forward` sent to its Triton model."""

import functools
import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

import triton_python_backend_utils as pb_utils

from .discovery import find_modules
from .exchange import read_request, respond
from .merging import answer_alone, answer_together
from .pipeline import Pipeline
from .proxy import Proxy
from .refusal import RefusedError
from .remote_graph import RemoteGraph
from .specs import Serving
from .wire import Arrays, count_rows, request_from_wire, response_to_wire


class Glue:
    def __init__(self, pipeline: Pipeline, serving: Serving) -> None:
        self._pipeline = pipeline
        self._interface = serving.interface
        self._logged: set[tuple[str, str]] = set()
        found = find_modules(pipeline.model)
        proxies = [
            Proxy(
                found[path].module,
                [(graph.contract, RemoteGraph(graph)) for graph in graphs],
                pipeline.classes,
                functools.partial(self._log_fallback, path),
            )
            for path, graphs in serving.modules.items()
        ]
        for proxy in proxies:
            proxy.install()
        for proxy in proxies:
            proxy.freeze()

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        read = [answer_alone(read_request(request), self._from_wire) for request in requests]
        if self._interface.merges:
            merged = iter(answer_together([arrays for arrays in read if isinstance(arrays, dict)], self._answer))
            return [respond(next(merged) if isinstance(arrays, dict) else arrays) for arrays in read]
        return [
            respond(answer_alone(arrays, functools.partial(self._answer, request=request)))
            if isinstance(arrays, dict)
            else respond(arrays)
            for arrays, request in zip(read, requests, strict=True)
        ]

    def _from_wire(self, arrays: Arrays) -> Arrays:
        return request_from_wire(arrays, self._interface)

    def _answer(self, arrays: Arrays, request: Any = None) -> Arrays:
        seed = _seed_of(request) if self._interface.seeded else None
        answer = self._pipeline.answer(arrays, self._interface, seed)
        return response_to_wire(answer, count_rows(arrays), self._interface)

    def _log_fallback(self, path: str, reason: str) -> None:
        kind_of_reason = (path, re.sub(r"[-\d.e]+", "", reason))
        if kind_of_reason not in self._logged:
            self._logged.add(kind_of_reason)
            pb_utils.Logger.log_warn(f"module {path or '(root)'!r} runs in PyTorch for calls like this one: {reason}")


def _seed_of(request: Any) -> int:
    # Without a seed of its own, a request must not go on from the seed of the one before.
    seed = json.loads(request.parameters() or "{}").get("seed", secrets.randbits(63))
    if type(seed) is not int or seed < 0:
        raise RefusedError(f"parameter 'seed' must be a whole number from 0 up, not {seed!r}")
    return seed
