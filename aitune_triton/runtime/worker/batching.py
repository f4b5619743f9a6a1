"""Runs the calls of several requests as one call of a graph, padded where the build showed that this is harmless."""

import math
import re
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ..graphs.cache_outputs import cache_outputs_of
from ..graphs.finite import read_flags
from ..graphs.guard import CHECKS_HOLD, Guard, Runner, Tensors, input_name
from ..specs import Contract, Length, Mask
from .batch_costs import BatchCosts
from .batch_layout import BatchLayout, size_of

_Axis = tuple[int, int]
"""The index of a tensor among those of a contract, and one of its axes."""
_MIN_LANE_SECONDS = 0.001
"""A shorter call is cheap beside the Python around it, of which a large batch saves more."""
_MAX_LANE_SECONDS = 0.1
"""A longer batch gets all cores. Should the load end meanwhile, its requests would wait beside idle ones."""
_READ_BYTES_A_SECOND, _SECONDS_OF_A_CALL = 10e9, 0.005
"""Generous guesses at what a batch saves on a CPU: it reads the weights once, and is one call."""
_LEAST_SAVING = 0.1
_EQUALITY = re.compile(r"shape\[(\d+)\]\[(\d+)\] == shape\[(\d+)\]\[(\d+)\]")


def inputs_of(steps: Sequence[Any]) -> list[str]:
    """Returns the names of the inputs that a graph reads, whose steps each have `inputs` and `outputs`."""
    made = {port.name for step in steps for port in step.outputs}
    return list(dict.fromkeys(port.name for step in steps for port in step.inputs if port.name not in made))


def with_masks(feed: Tensors, masks: Sequence[Mask]) -> Tensors:
    """Adds the masks that a call left out because they would be all ones."""

    def ones(mask: Mask) -> torch.Tensor:
        like = feed[mask.like[0]]
        shape = (like.shape[0], like.shape[mask.like[1]] + mask.longer_by)
        return torch.ones(shape, dtype=getattr(torch, mask.dtype), device=like.device)

    return feed | {mask.name: ones(mask) for mask in masks}


def most_row_seconds(module: torch.nn.Module) -> float:
    """Returns how long a row may take on a CPU for batches to be worth their memory, and the wait for the last row."""
    weight_bytes = sum(weight.nbytes for weight in module.parameters())
    return (weight_bytes / _READ_BYTES_A_SECOND + _SECONDS_OF_A_CALL) / _LEAST_SAVING


class Lane(NamedTuple):
    """A runner with one thread, of a graph that otherwise has this many `cores`."""

    runner: Runner
    cores: int


class Batcher:
    """Batches calls for one graph, whose rows are independent.

    `names` are the inputs that it reads row by row, and `numbers` those that hold one value for all rows. `lane` is
    the same graph on a single core. While no row has taken less than `most_row_seconds`, calls run one by one.
    """

    def __init__(
        self,
        runner: Runner,
        contract: Contract,
        names: Sequence[str],
        max_rows: int,
        lengths: Sequence[Length],
        numbers: Sequence[str] = (),
        lane: Lane | None = None,
        most_row_seconds: float = math.inf,
    ) -> None:
        self._most_row_seconds = most_row_seconds
        self._least_row_seconds: float | None = None
        self._lane = lane
        self._numbers = numbers
        self._runner = runner
        self._guard = Guard(contract)
        self._names = names
        self._unread_axes = _unread_axes_tied_to(names, contract)
        self._max_rows = max_rows
        self._lengths = lengths
        self._costs = BatchCosts()
        self._cache_outputs = cache_outputs_of(contract)
        padded = {axis for length in lengths for axis in length.inputs}
        ranks = dict(zip(map(input_name, contract.tensor_names), map(len, contract.ranges), strict=True))
        self._equal_axes = [(n, axis) for n in names for axis in range(1, ranks.get(n, 1)) if (n, axis) not in padded]

    def key(self, feed: Tensors) -> Hashable:
        """Returns what the feeds of one batch have in common."""
        shapes = {name: feed[name].shape for name in self._names}
        sizes = [shapes[name][axis] for name, axis in self._equal_axes]
        for length in self._lengths:
            first, *others = [shapes[name][axis] for name, axis in length.inputs]
            masks_on_host = [feed[name] for name in length.masks if feed[name].is_cpu]
            may_pad = first <= length.most and not any(map(has_an_empty_row, masks_on_host))
            sizes += [0 if may_pad else first, *(other - first for other in others)]
        return (*sizes, *(repr(feed[name].item()) for name in self._numbers))

    def choose(self, feeds: Sequence[Tensors]) -> tuple[list[int], bool]:
        """Returns the places of the feeds that are worth running with the first, and whether no more would fit."""
        if (self._least_row_seconds or 0) > self._most_row_seconds:
            return [0], True
        shapes = list(map(self._rows_and_width, feeds))
        places = next(group for group in self._costs.cheapest_groups(shapes, self._max_rows) if 0 in group)
        return places, sum(shapes[place][0] for place in places) >= self._max_rows

    def fits_a_lane(self, feeds: Sequence[Tensors]) -> bool:
        if self._lane is None or (seconds := self._costs.predicted_seconds(self._padded_size(feeds))) is None:
            return False
        return _MIN_LANE_SECONDS < seconds * self._lane.cores < _MAX_LANE_SECONDS

    def observe(self, feeds: Sequence[Tensors], started_at: float, is_in_a_lane: bool) -> None:
        """Notes how long a batch took."""
        seconds = (time.monotonic() - started_at) / (self._lane.cores if self._lane and is_in_a_lane else 1)
        row_seconds = seconds / sum(len(feed[self._names[0]]) for feed in feeds)
        self._least_row_seconds = min(row_seconds, self._least_row_seconds or math.inf)
        if self._lengths and not self._cache_outputs:  # With a cache, reading the weights outweighs any padding.
            self._costs.observe(self._padded_size(feeds), seconds)

    def takes(self, feed: Tensors) -> bool:
        """Tells whether the graph's contract holds for a feed's sizes.

        An input that the graph never reads is neither joined nor padded, and is taken to have grown with the others.
        """
        if not self._unread_axes:
            return self._guard.takes_feed(feed)
        sizes = [list(shape) for shape in self._guard.sizes_of_feed(feed)]
        for (unread, axis), (read, its_axis) in self._unread_axes.items():
            sizes[unread][axis] = sizes[read][its_axis]
        return self._guard.takes(sizes)

    def run(self, feeds: Sequence[Tensors], is_in_a_lane: bool = False) -> list[Tensors] | None:
        """Returns the outputs for each feed, or None if the graph does not take them together."""
        layout = BatchLayout(feeds, self._names, self._lengths)
        joined = feeds[0] | layout.join()
        if not self.takes(joined):
            return None
        outputs = (self._lane.runner if self._lane and is_in_a_lane else self._runner)(joined)
        flags = [outputs[CHECKS_HOLD]] if CHECKS_HOLD in outputs else []
        for length in self._lengths:
            # A mask on a GPU is looked at only now, when there is a wait anyway.
            padded = [name for name in length.masks if layout.is_padded(name)]
            flags += [_shows_something(joined[name]) for name in padded if not joined[name].is_cpu]
        if not read_flags(flags, outputs.values()):
            return None
        return layout.split(outputs, self._cache_outputs)

    def _padded_size(self, feeds: Sequence[Tensors]) -> int:
        rows, widths = zip(*map(self._rows_and_width, feeds), strict=True)
        return int(sum(rows) * max(widths))

    def _rows_and_width(self, feed: Tensors) -> tuple[int, int]:
        return feed[self._names[0]].shape[0], 1 + sum(size_of(length, feed) for length in self._lengths)


def _unread_axes_tied_to(names: Sequence[str], contract: Contract) -> dict[_Axis, _Axis]:
    """Maps the axes of the inputs that are not among `names` to axes of those that are, where the two must be equal."""
    equals: dict[_Axis, set[_Axis]] = {}
    for found in filter(None, map(_EQUALITY.fullmatch, contract.conditions)):
        one, other = (int(found[1]), int(found[2])), (int(found[3]), int(found[4]))
        group = equals.get(one, {one}) | equals.get(other, {other})
        equals |= dict.fromkeys(group, group)
    read = {index for index, name in enumerate(contract.tensor_names) if input_name(name) in names}
    unread = set(range(len(contract.tensor_names))) - read
    return {axis: peer for axis in equals if axis[0] in unread for peer in sorted(equals[axis]) if peer[0] in read}


def has_an_empty_row(mask: torch.Tensor) -> bool:
    """Tells whether a mask hides all of a row. Attention may then spread over all positions, the padding included."""
    return not _shows_something(mask).all()


def _shows_something(mask: torch.Tensor) -> torch.Tensor:
    """Returns, for each row of a mask, whether it leaves any position visible."""
    return mask.reshape(len(mask), -1).any(1).bool()
