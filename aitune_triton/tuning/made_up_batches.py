"""Makes up the calls of a loop's module that only joined requests would bring: more rows, and masks for the padding.

One request alone often has one row and no mask, so its own calls lead to no graph that others could share.
"""

import itertools
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ..records.capture import CallGroup, RecordedCall, Recording
from ..runtime.values.calls import Binder, flatten_call, rebuild_call
from ..runtime.values.class_names import ClassTable
from ..runtime.values.signatures import signature_of
from .replay import Replayer
from .sizes import families, varying_axes

logger = logging.getLogger(__name__)

MaskLength = tuple[int, int, int]
"""A tensor's place, one of its axes, and how much longer than that the mask is."""


def joined_calls(recording: Recording, replayer: Replayer, classes: ClassTable, max_requests: int) -> CallGroup | None:
    """Makes up padded batches of a loop's calls. Returns None if the recorded ones are such, or none is taken."""
    loops = [group for group in recording.groups if any(call.weight > 1 for call in group.calls)]
    if not loops:
        return None
    # Calls that have a mask only when a request pads its own rows never have one row, and their graph is not batched.
    group = max(loops, key=lambda group: (-min(call.held_rows for call in group.calls), len(group.tensor_names)))
    varying = varying_axes([call.sizes for call in group.calls])
    if group.bounds or any(place == len(group.tensor_names) for place, _ in varying):
        return None
    maker = _Maker(recording.module, group, replayer, classes)
    masks = maker.find_masks()
    if not masks and any(axis == 0 for _, axis in varying):
        return None
    return maker.group_with(masks, max_requests)


class _Maker:
    """Makes up padded batches, and finds the masks for them, from the recorded calls of one group."""

    def __init__(self, module: torch.nn.Module, group: CallGroup, replayer: Replayer, classes: ClassTable) -> None:
        self._signature = signature_of(module.forward)
        self._group = group
        self._replayer = replayer
        self._classes = classes
        fewest_rows = min(call.held_rows for call in group.calls)
        wanted = [call for call in group.calls if call.is_wanted and call.held_rows == fewest_rows]
        wanted.sort(key=lambda call: call.must_answer)  # Of the calls with the same shapes, the last one is kept.
        self._calls = sorted({call.shapes: call for call in wanted}.values(), key=lambda call: call.elements)

    def find_masks(self) -> dict[str, MaskLength]:
        """Finds the parameters that were left out, for which all ones change nothing and a zero does."""
        shapes, given = [call.shapes for call in self._group.calls], dict(self._group.signature[0])
        leaders = [family.leader for family in families([a for a in varying_axes(shapes) if a[1]], shapes)]
        lengths = [(*leader, longer_by) for leader, longer_by in itertools.product(leaders, (1, 0))]
        names = [name for name in self._signature.parameters if name.endswith("mask") and name not in given]
        usual = [call for call in self._calls if not call.is_beyond][-1:]
        masks: dict[str, MaskLength] = {}
        for name, length, call in itertools.product(names, lengths, usual):
            if name not in masks and self._is_a_mask(call, {name: length}):
                masks[name] = length
        return masks

    def group_with(self, masks: Mapping[str, MaskLength], max_requests: int) -> CallGroup | None:
        made = []
        other_counts = itertools.product(self._calls[:1], (1, max_requests))
        for call, requests in [*((call, 2) for call in self._calls), *other_counts]:
            if self._result(self._arguments(call, requests, masks, is_padded=True)) is None:
                return None
            flat = flatten_call(self._arguments(call, requests, masks, is_padded=True), self._classes)
            joined = call.with_values(flat.parts.tensors, call.numbers, f"{call.origin}, joined with others")
            rows = call.held_rows * requests
            made.append(replace(joined, entry_rows=rows, must_answer=call.must_answer, is_beyond=call.is_beyond))
        if not made:
            return None
        names = tuple(flat.parts.tensor_paths), tuple(flat.parts.number_paths)
        return CallGroup(flat.signature, *names, tuple(made), enter_state=self._group.enter_state)

    def _is_a_mask(self, call: RecordedCall, mask: Mapping[str, MaskLength]) -> bool:
        ways: tuple[tuple[Mapping[str, MaskLength], bool], ...] = (({}, False), (mask, False), (mask, True))
        plain, ones, padded = (self._result(self._arguments(call, 1, *way)) for way in ways)
        if plain is None or ones is None or padded is None:
            return False
        return _are_close(plain, ones) and not _are_close(plain, padded)

    def _arguments(
        self, call: RecordedCall, requests: int, masks: Mapping[str, MaskLength], is_padded: bool
    ) -> dict[str, Any]:
        self._group.enter_state()
        tensors = [torch.cat([tensor] * requests) if tensor.ndim else tensor for tensor in call.tensors()]
        arguments = rebuild_call(self._group.signature, tensors, call.numbers, self._classes)
        for name, (place, axis, longer_by) in masks.items():
            like = tensors[place]
            arguments[name] = like.new_ones((like.shape[0], like.shape[axis] + longer_by), dtype=torch.int64)
            arguments[name][-1, : like.shape[axis] // 2 * is_padded] = 0
        binder = Binder(self._signature)
        canonical: dict[str, Any] = binder.call(lambda *args, **kwargs: binder.canonical(args, kwargs), arguments)
        return canonical

    def _result(self, arguments: Mapping[str, Any]) -> list[torch.Tensor] | None:
        try:
            result = self._replayer.in_pytorch(arguments)
        except Exception as error:  # The model's own objection to a call that no request made.
            logger.debug("PyTorch does not take a made-up batch: %r", error)
            return None
        return flatten_call({"result": result}, self._classes).parts.tensors


def _are_close(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    pairs = zip(first, second, strict=False)
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5) for a, b in pairs)
