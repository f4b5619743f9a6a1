"""The glue model: runs the user's own code on waiting requests, merged where that cannot change an answer."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence

from ..pipeline import Pipeline
from ..specs import Interface, Kind
from ..values.merging import answer_alone, answer_groups, equal_groups, merge
from ..values.messages import Request
from ..values.refusal import RefusedError
from ..values.wire import Arrays, count_rows, request_from_wire, response_to_wire
from .cancellation import Cancellation, Cancelled
from .interleaving.tasks import keep_turn
from .length_groups import LengthGroups
from .merged_steps import MergedSteps, NotMergeableError
from .triton_link import TritonLink

Route = Callable[[Callable[[], None]], Pipeline]
"""Gives the pipeline with its graphs in place, which calls the function before each call of a tuned module."""


class Glue:
    """Answers a batch of requests: each gets its own answer, or its own error."""

    def __init__(self, route: Route, interface: Interface, link: TritonLink) -> None:
        self._cancellation = Cancellation(link.are_cancelled)
        self._pipeline = route(self._cancellation.check)
        self._interface = interface
        self._link = link
        self._steps = MergedSteps(self._pipeline, interface)
        self._logged: set[str] = set()
        texts = [field.name for field in interface.inputs if field.kind == Kind.TEXT_ROWS]
        self._lengths = LengthGroups(texts) if texts and interface.merges else None

    def execute(self, requests: Sequence[Request]) -> list[Arrays | BaseException]:
        read = [answer_alone(request, self._read) for request in requests]
        valid = {place: arrays for place, arrays in enumerate(read) if isinstance(arrays, dict)}
        answers: dict[int, Arrays | BaseException] = dict(enumerate(read))
        for group in self._groups(valid):
            try:
                answers |= answer_groups(
                    [group],
                    lambda places: self._together(places, [valid[place] for place in places]),
                    lambda place: self._alone(place, valid[place], requests[place]),
                )
            except Cancelled as cancelled:
                answers |= dict.fromkeys(group, cancelled)
        self._cancellation.watch(())
        return list(answers.values())

    def _read(self, request: Request) -> Arrays:
        return request_from_wire(request.arrays, self._interface, request.parameters)

    def _groups(self, requests: dict[int, Arrays]) -> Iterator[list[int]]:
        places, waiting = list(requests), list(requests.values())
        if not self._interface.merges or len(places) == 1:
            yield from ([place] for place in places)
            return
        for group in equal_groups(waiting):
            parts = self._lengths.split([waiting[n] for n in group]) if self._lengths else [range(len(group))]
            yield from ([places[group[n]] for n in part] for part in parts)

    def _together(self, places: Sequence[int], group: Sequence[Arrays]) -> list[Arrays]:
        keep_turn()  # The watch on rows is kept for the whole process.
        self._cancellation.watch(places)
        start = time.perf_counter()
        try:
            answers = self._steps.answer(group)
        except NotMergeableError as reason:
            if str(reason) not in self._logged:
                self._logged.add(str(reason))
                self._link.log_warning(f"requests like these are answered whole, and one by one: {reason}")
            raise
        self._observe(merge(group), start)
        if len(group) > 1:
            self._link.tally.add_merged_call(len(group))
        pairs = zip(answers, group, strict=True)
        return [response_to_wire(answer, count_rows(arrays), self._interface) for answer, arrays in pairs]

    def _alone(self, place: int, arrays: Arrays, request: Request) -> Arrays:
        interface, rows = self._interface, count_rows(arrays)
        if interface.merges and rows > interface.max_batch_size:
            # If its pieces fail, the whole request gives the answer or the error that counts.
            in_pieces = answer_alone([arrays], lambda group: self._together([place], group))
            if not isinstance(in_pieces, Exception):
                return in_pieces[0]
        self._cancellation.watch([place])
        start = time.perf_counter()
        answer = self._pipeline.answer(arrays, interface, seed_of(request, interface))
        self._observe(arrays, start)
        return response_to_wire(answer, rows, interface)

    def _observe(self, arrays: Arrays, start: float) -> None:
        if self._lengths and count_rows(arrays) <= self._interface.max_batch_size:
            self._lengths.observe(arrays, time.perf_counter() - start)


def seed_of(request: Request, interface: Interface) -> int | None:
    if not interface.seeded:
        return None
    # Without a seed of its own, a request must not go on from the seed of the one before.
    seed = request.parameters.get("seed", secrets.randbits(63))
    if type(seed) is not int or seed < 0:
        raise RefusedError(f"parameter 'seed' must be a whole number from 0 up, not {seed!r}")
    return seed
