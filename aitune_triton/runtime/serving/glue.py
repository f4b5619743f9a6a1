"""The glue model: runs the user's own code on waiting requests, merged where the build showed that to be safe."""

import json
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..pipeline import Pipeline
from ..specs import Kind, Serving
from ..values.refusal import RefusedError
from ..values.wire import Arrays, count_rows, request_from_wire, response_to_wire
from .cancellation import Cancellation, Cancelled
from .exchange import read_request, respond
from .length_groups import LengthGroups
from .loop_exits import LoopExits
from .merging import answer_alone, equal_groups, merge, split_rows
from .routing import route_modules


class Glue:
    def __init__(self, pipeline: Pipeline, serving: Serving, folder: Path) -> None:
        self._cancellation = Cancellation()
        self._pipeline = route_modules(pipeline, serving, folder, self._cancellation.check)
        self._interface = interface = serving.interface
        texts = [field.name for field in interface.inputs if field.kind == Kind.TEXT_ROWS]
        self._lengths = LengthGroups(texts) if texts and interface.merges else None

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        read = [answer_alone(read_request(request), self._from_wire) for request in requests]
        answers: list[Arrays | BaseException] = list(read)
        valid = {index: arrays for index, arrays in enumerate(read) if isinstance(arrays, dict)}
        for group in self._groups(valid):
            answered = self._answer_group([valid[index] for index in group], [requests[index] for index in group])
            for index, answer in zip(group, answered, strict=True):
                answers[index] = answer
        self._cancellation.watch(())  # Triton frees the requests when this returns.
        return [respond(answer) for answer in answers]

    def _from_wire(self, arrays: Arrays) -> Arrays:
        return request_from_wire(arrays, self._interface)

    def _groups(self, requests: dict[int, Arrays]) -> list[list[int]]:
        if not self._interface.merges or len(requests) == 1:
            return [[index] for index in requests]
        groups = equal_groups(requests)
        if self._lengths is None:
            return groups
        parts = [(group, self._lengths.split([requests[index] for index in group])) for group in groups]
        return [[group[place] for place in places] for group, split in parts for places in split]

    def _answer_group(self, group: Sequence[Arrays], requests: Sequence[Any]) -> Sequence[Arrays | BaseException]:
        self._cancellation.watch(requests)
        try:
            if len(group) == 1:
                return [self._answer(group[0], _seed_of(requests[0]) if self._interface.seeded else None)]
            return split_rows(self._answer_merged(merge(group)), [count_rows(arrays) for arrays in group])
        except Cancelled as cancelled:
            return [cancelled] * len(group)
        except Exception as error:
            if len(group) == 1:
                return [error]
        # The error belongs to some of the requests only; alone, each shows whether it is one of them.
        return [self._answer_group([arrays], [request])[0] for arrays, request in zip(group, requests, strict=True)]

    def _answer_merged(self, arrays: Arrays) -> Arrays:
        if not self._interface.unproven_exits:
            return self._answer(arrays, None)
        with LoopExits(count_rows(arrays)) as exits:
            answer = self._answer(arrays, None)
        if exits.split.intersection(self._interface.unproven_exits):
            raise RefusedError("some rows ended before others")
        return answer

    def _answer(self, arrays: Arrays, seed: int | None) -> Arrays:
        start = time.perf_counter()
        answer = self._pipeline.answer(arrays, self._interface, seed)
        if self._lengths:
            self._lengths.observe(arrays, time.perf_counter() - start)
        return response_to_wire(answer, count_rows(arrays), self._interface)


def _seed_of(request: Any) -> int:
    # Without a seed of its own, a request must not go on from the seed of the one before.
    seed = json.loads(request.parameters() or "{}").get("seed", secrets.randbits(63))
    if type(seed) is not int or seed < 0:
        raise RefusedError(f"parameter 'seed' must be a whole number from 0 up, not {seed!r}")
    return seed
