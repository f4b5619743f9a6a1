"""Makes up the calls that a prompt in chunks would bring: several tokens, after the cache of those before them.

A loop like `generate()` makes no such call. It gives all its tokens with an empty cache, and then one at a time.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ..records.capture import CallGroup, RecordedCall
from ..runtime.graphs.cache_outputs import cache_outputs_of
from ..runtime.graphs.guard import Guard
from ..runtime.specs import MAX_WHOLE_PROMPT
from ..runtime.values.calls import flatten_call, rebuild_call
from ..runtime.values.class_names import ClassTable
from .exported_graph import ExportedGraph
from .replay import Replayer

logger = logging.getLogger(__name__)

MIN_LONG_PROMPT = 4 * MAX_WHOLE_PROMPT
"""A model that does not take this many tokens has little to gain from one more graph."""

_CHUNKS = ((1, MIN_LONG_PROMPT - 67, 67), (2, 7, 3), (1, 9, 4), (3, 2, 2))
"""The rows, cached positions and new positions of each call."""


@dataclass(frozen=True, kw_only=True)
class ChunkGroup(CallGroup):
    """Made-up calls that go on from the cache of a prompt's start."""

    prompt: "PromptGraph"


@dataclass(frozen=True)
class PromptGraph:
    """A graph that takes any number of tokens, and fills a library's cache. Inputs are given by their places."""

    graph: ExportedGraph
    example: RecordedCall
    """Its longest call without padding."""
    tokens: tuple[int, ...]
    """The inputs with one number for each position, on axis 1."""
    masks: tuple[int, ...]

    def stretched(self, rows: int, length: int) -> list[torch.Tensor]:
        """Returns the example's tensors at another size. Positions count on, and tokens are drawn from the table."""
        limits, draw = dict(self.graph.contract.index_limits), torch.Generator().manual_seed(length)
        has_rows = {place for place, axis in self.graph.axes if axis == 0}
        tensors = self.example.tensors()
        positions = [place for place in self.tokens if (tensors[place].diff() == 1).all()]
        if len(positions) == len(self.tokens):  # A sample's ids may count up too, and some input has to hold them.
            del positions[0]
        for place, tensor in enumerate(tensors):
            if place in has_rows:
                tensor = tensors[place] = torch.cat([tensor[:1]] * rows)
            if place not in (*self.tokens, *self.masks):
                continue
            steps = torch.arange(length, device=tensor.device)
            if place in positions:
                tensors[place] = (tensor[:, :1] + steps).to(tensor.dtype)
            elif place in self.tokens and place in limits:
                tensors[place] = torch.randint(limits[place], (len(tensor), length), generator=draw).to(tensor)
            else:
                tensors[place] = tensor[:, steps % tensor.shape[1]]
        return tensors

    def takes(self, tensors: Sequence[torch.Tensor]) -> bool:
        contract = self.graph.contract
        is_in_tables = all(tensors[place].max() < limit for place, limit in contract.index_limits)
        return is_in_tables and Guard(contract).takes([*(tensor.shape for tensor in tensors), self.example.numbers])

    @property
    def why_not_cut(self) -> str | None:
        """What rules chunks out, as far as the trace shows it."""
        contract = self.graph.contract
        for name in (contract.tensor_names[place] for place in self.tokens):
            if name in self.graph.inspected_inputs:
                return f"the code compares or counts the values of {name!r}"
        cache = cache_outputs_of(contract)
        if any(rank == 0 for _, rank, _ in contract.outcome.outputs) or None in contract.constants:
            return "a number varies among its calls, such as a sliding window's position"
        if contract.outcome.overwritten_tensors or cache.intersection(contract.may_be_infinite):
            return "it writes into a tensor that it is given, or its cache is not finite"
        return None


def find_prompt_graph(graphs: Sequence[ExportedGraph]) -> PromptGraph | None:
    """Returns the first that takes a long prompt without padding."""
    for graph in graphs:
        contract, lengths = graph.contract, [(place, axis) for place, axis in graph.axes if axis]
        forms = [contract.signature[1][place] for place, _ in lengths if place < len(contract.tensor_names)]
        are_tokens = all(rank == 2 and dtype in ("int64", "int32", "bool") for dtype, _, rank in forms)
        if not (graph.is_usual and forms and len(forms) == len(lengths) and are_tokens and cache_outputs_of(contract)):
            continue
        masks = tuple(place for place, _ in lengths if contract.tensor_names[place].endswith("mask"))
        tokens = tuple(place for place, _ in lengths if place not in masks)
        calls = sorted(graph.calls, key=lambda call: -call.shapes[lengths[0][0]][1])
        example = next((call for call in calls if all((call.tensors()[place] == 1).all() for place in masks)), None)
        if tokens and example:
            prompt = PromptGraph(graph, example, tokens, masks)
            if prompt.takes(prompt.stretched(1, MIN_LONG_PROMPT)):
                return prompt
    return None


def chunk_calls(prompt: PromptGraph, replayer: Replayer, classes: ClassTable) -> ChunkGroup | None:
    """Returns None if the module does not take them, or if some of its cache does not grow with the prompt."""
    group, numbers, calls = prompt.graph.group, prompt.example.numbers, list[RecordedCall]()
    flat_calls = []
    for rows, cached, new in _CHUNKS:
        whole = prompt.stretched(rows, cached + new)
        if not prompt.takes(whole):
            continue
        start = [t[:, :cached].clone() if n in (*prompt.tokens, *prompt.masks) else t for n, t in enumerate(whole)]
        group.enter_state()
        arguments = rebuild_call(group.signature, start, numbers, classes)
        try:
            replayer.in_pytorch(arguments)
        except Exception as error:  # The model's own objection to a call that no request made.
            logger.debug("PyTorch does not take a made-up prompt: %r", error)
            return None
        flat = flatten_call(arguments, classes)
        tensors = dict(zip(flat.parts.tensor_paths, flat.parts.tensors, strict=True))
        grown = [tensor for name, tensor in tensors.items() if name not in group.tensor_names]
        if not grown or not all(cached in tensor.shape[1:] for tensor in grown):
            return None
        tensors |= {group.tensor_names[place]: whole[place][:, cached:].clone() for place in prompt.tokens}
        tensors |= {group.tensor_names[place]: whole[place] for place in prompt.masks}
        call = prompt.example.with_values(list(tensors.values()), flat.parts.numbers, "a chunk of a made-up prompt")
        calls.append(replace(call, entry_rows=len(whole[prompt.tokens[0]])))
        flat_calls.append(flat)
    if len(calls) < 2 or len({flat.signature for flat in flat_calls}) > 1:
        return None
    names = tuple(flat.parts.tensor_paths), tuple(flat.parts.number_paths)
    chunks = ChunkGroup(flat.signature, *names, tuple(calls), enter_state=group.enter_state, prompt=prompt)
    try:
        for call in calls:
            replayer.in_pytorch(replayer.arguments(chunks, call))
    except Exception as error:  # As above.
        logger.debug("PyTorch does not take a made-up chunk: %r", error)
        return None
    return chunks
