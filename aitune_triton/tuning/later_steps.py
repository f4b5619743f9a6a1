"""Makes up the later steps of a loop that every sample left after one, so that its cache is not taken to be fixed."""

import logging
from dataclasses import replace

from ..records.capture import CallGroup, RecordedCall
from ..runtime.values.calls import flatten_call
from ..runtime.values.class_names import ClassTable
from .replay import Replayer
from .sizes import varying_axes

logger = logging.getLogger(__name__)

_KEPT_STEPS = (1, 8, 32)


def with_later_steps(group: CallGroup, replayer: Replayer, classes: ClassTable) -> CallGroup:
    """Adds the calls of a loop's later steps.

    The module is called again and again on the same arguments, for as long as it grows a tensor inside them.
    """
    varying = varying_axes([call.shapes for call in group.calls])
    first = next((call for call in group.calls if call.must_answer), None)
    if first is None or group.bounds or any(axis for _, axis in varying):
        return group
    arguments = replayer.arguments(group, first)
    if not flatten_call(arguments, classes).parts.objects:
        return group
    later: list[RecordedCall] = []
    sizes: list[int] = []
    for step in range(_KEPT_STEPS[-1] + 1):
        flat = flatten_call(arguments, classes)
        sizes.append(sum(tensor.numel() for tensor in flat.parts.tensors))
        if step and (flat.signature != group.signature or sizes[-1] <= sizes[-2]):
            break
        if step and sizes[-1] - sizes[-2] > sizes[1] - sizes[0]:
            return group  # A cache grows evenly. This is such as a picture that is enlarged in place.
        origin = f"{first.origin}, {step} steps on"
        made = [first.with_values(flat.parts.tensors, flat.parts.numbers, origin)] if step in _KEPT_STEPS else []
        try:
            replayer.in_pytorch(arguments)
        except Exception as error:  # The model's own objection to a call that no request made.
            logger.debug("PyTorch does not answer %s: %r", origin, error)
            break
        later += [replace(call, must_answer=False, is_beyond=True) for call in made]
    return replace(group, calls=(*group.calls, *later))
