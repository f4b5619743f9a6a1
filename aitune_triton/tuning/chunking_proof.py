"""Shows up to which length a prompt gives the same outputs in chunks as it does whole: f(a + b) = f(b, cache of a).

That fails for a model that is not causal, and from the length on at which its positions depend on the whole length.
If it holds at the longest length that is tried, and the trace never reads the whole length, it holds at any. The prefix
cache rests on the same proof.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

from ..backends.precisions import tolerance_for
from ..backends.target import Target
from ..checks.comparison import compare
from ..errors import AttemptFailedError
from ..records.tuning import TunedGraph, TunedModule
from ..runtime.graphs.cache_outputs import cache_outputs_of
from ..runtime.graphs.chunks import ChunkRunner
from ..runtime.graphs.guard import CHECKS_HOLD, Guard, Runner, Tensors, chain, graph_inputs, input_name
from ..runtime.graphs.lookahead import LookaheadRunner
from ..runtime.specs import UNBOUNDED, Chunking, Contract, Lookahead
from .exported_graph import ExportedGraph
from .lookahead_proof import find_step_graph, prove_lookahead
from .made_up_chunks import MIN_LONG_PROMPT, ChunkGroup, PromptGraph, find_prompt_graph
from .replay import as_array, open_file

logger = logging.getLogger(__name__)

_USUAL_LONGEST = 4096
"""Longer prompts are tried only if a recorded call is as long."""


def with_chunkings(tuned: TunedModule, exported: Sequence[ExportedGraph], target: Target) -> TunedModule:
    """Adds to each graph that starts a prompt how long ones are cut, or a note on why they are not."""
    graphs = list(tuned.graphs)
    for state in dict.fromkeys(graph.group.enter_state for graph in exported):
        prompt = find_prompt_graph([graph for graph in exported if graph.group.enter_state == state])
        if prompt is None:
            continue
        first = graphs[place := exported.index(prompt.graph)]
        try:
            graphs[place] = _prove(prompt, first, exported, tuned, target)
        except AttemptFailedError as error:
            graphs[place] = replace(first, notes=(*first.notes, f"prompts run whole, with no prefix cache: {error}"))
    return replace(tuned, graphs=tuple(graphs))


def _place_of_later_graph(prompt: PromptGraph, exported: Sequence[ExportedGraph]) -> int:
    if prompt.why_not_cut:
        raise AttemptFailedError(prompt.why_not_cut)
    for place, graph in enumerate(exported):
        if isinstance(graph.group, ChunkGroup) and graph.group.prompt.graph is prompt.graph:
            return place
    raise AttemptFailedError("no graph takes several tokens after a cache with an entry for each earlier one")


def _prove(
    prompt: PromptGraph, first: TunedGraph, exported: Sequence[ExportedGraph], tuned: TunedModule, target: Target
) -> TunedGraph:
    """Returns the first graph with its chunking, and with lookahead where that holds too."""
    later = tuned.graphs[place := _place_of_later_graph(prompt, exported)]
    if tuned.mixes_rows:
        raise AttemptFailedError("dynamic quantisation makes each position depend on the others")
    if not _has_no_other_limits(later.contract, first.contract):
        raise AttemptFailedError("a later chunk would have other outputs or checks than the first")
    logger.info("Checking long prompts in chunks")
    run_first, run_later = (chain([open_file(file, target) for file in graph.files]) for graph in (first, later))
    proof = _Proof(prompt, first.contract, run_first, tuned.precision)
    chunking = proof.describe(place, later.contract)
    chunks = ChunkRunner(chunking, (first.contract, run_first), (later.contract, run_later))
    recorded = max(call.shapes[prompt.tokens[0]][1] for call in prompt.graph.calls)
    if not proof.holds(chunks, MIN_LONG_PROMPT):
        raise AttemptFailedError("its outputs differ when it is given a prompt in chunks")
    most = longest = max(_USUAL_LONGEST, 1 << (recorded - 1).bit_length())
    while most > MIN_LONG_PROMPT and not proof.holds(chunks, most):
        most //= 2
    has_no_limit = most == longest and not prompt.graph.may_read_whole_length
    sizes = f"{first.sizes}; in chunks and with the prefix cache {'at any length' if has_no_limit else f'up to {most}'}"
    first = replace(first, chunking=replace(chunking, most=UNBOUNDED if has_no_limit else most), sizes=sizes)
    try:
        step = find_step_graph(exported, chunking)
        run_step = chain([open_file(file, target) for file in tuned.graphs[step].files])
        feed, whole = proof.last_proven
        ahead = LookaheadRunner(chunking, later.contract, run_later)
        prove_lookahead(ahead, (tuned.graphs[step].contract, run_step), feed, chunks.cache_in(whole), proof.agree)
    except AttemptFailedError as error:
        return replace(first, notes=(*first.notes, f"replies are generated without lookahead: {error}"))
    return replace(first, lookahead=Lookahead(step, most), sizes=f"{sizes}, and with lookahead up to {most}")


def _has_no_other_limits(later: Contract, first: Contract) -> bool:
    """Tells whether the first graph's guard, which checks a prompt and its outputs, does so for the later one too."""
    limits = [{(c.tensor_names[place], limit) for place, limit in c.index_limits} for c in (later, first)]
    has_the_flag = bool(later.value_checks) or not first.value_checks
    is_alike = later.outcome.outputs == first.outcome.outputs and None not in later.constants
    return limits[0] <= limits[1] and has_the_flag and is_alike


class _Proof:
    """Runs made-up prompts whole, and compares chunks with that."""

    def __init__(self, prompt: PromptGraph, contract: Contract, run: Runner, precision: str) -> None:
        self._prompt = prompt
        self._contract = contract
        self._run = run
        self._tolerance = tolerance_for([precision])
        self.last_proven: tuple[Tensors, Tensors] = {}, {}
        """The last prompt for which chunks held, and its outputs."""

    def describe(self, place: int, later: Contract) -> Chunking:
        """Finds, from two short prompts, the axis along which the cache grows. No other output may grow."""
        lengths, contract = (5, 11), self._contract
        (_, short), (_, long) = (self._whole(length) or ({}, {}) for length in lengths)
        cache = [name for name, _, _ in contract.outcome.outputs if name in cache_outputs_of(contract)]
        inputs = [input_name(name) for name in later.tensor_names if name not in contract.tensor_names]
        growth = {
            (name, axis, sizes)
            for name in short.keys() & long.keys()
            for axis, sizes in enumerate(zip(short[name].shape, long[name].shape, strict=True))
            if sizes[0] != sizes[1]
        }
        axis = min((axis for _, axis, _ in growth), default=0)
        if growth != {(name, axis, lengths) for name in cache} or len(inputs) != len(cache):
            raise AttemptFailedError("its result grows with the prompt, or a part of its cache does not")
        tokens, masks = (
            tuple(input_name(contract.tensor_names[place]) for place in places)
            for places in (self._prompt.tokens, self._prompt.masks)
        )
        position_bytes = sum(long[name].nbytes for name in cache) // long[cache[0]].shape[0] // lengths[1]
        return Chunking(place, tokens, masks, tuple(zip(cache, inputs, strict=True)), axis, position_bytes, 0)

    def holds(self, chunks: ChunkRunner, length: int) -> bool:
        """Runs chunks from the start, the middle and the end of a prompt, each after the whole prompt's cache."""
        try:
            feed, whole = self._whole(length) or ({}, {})
            spans = ((0, 32), (32, 97), (length // 2 - 7, length // 2 + 21), (length - 3, length))
            if not (whole and all(self._agrees(chunks, feed, whole, *span) for span in spans)):
                return False
        except AttemptFailedError:  # Past the model's own limit.
            return False
        self.last_proven = feed, whole
        return True

    def agree(self, expected: Tensors, actual: Tensors) -> bool:
        arrays = [{name: as_array(outputs[name]) for name in expected} for outputs in (expected, actual)]
        return compare(arrays[0], arrays[1], self._tolerance, inner=True).problem is None

    def _agrees(self, chunks: ChunkRunner, feed: Tensors, whole: Tensors, start: int, end: int) -> bool:
        axis, cache = chunks.chunking.axis, chunks.cache_in(whole)
        actual = chunks.run(feed, start, end, {name: tensor.narrow(axis, 0, start) for name, tensor in cache.items()})
        if actual is None:
            return False
        expected = {name: tensor.narrow(axis, 0, end) for name, tensor in cache.items()}
        if end == feed[chunks.chunking.tokens[0]].shape[1]:
            expected = {name: tensor for name, tensor in whole.items() if name != CHECKS_HOLD}
        return self.agree(expected, actual)

    def _whole(self, length: int) -> tuple[Tensors, Tensors] | None:
        """Returns a prompt and its outputs, or None if the graph does not take that length."""
        tensors = self._prompt.stretched(1, length)
        feed = graph_inputs(self._contract, tensors, self._prompt.example.numbers)
        if not (self._prompt.takes(tensors) and Guard(self._contract).takes_feed(feed)):
            return None
        outputs = self._run(feed)
        return (feed, outputs) if CHECKS_HOLD not in outputs or outputs[CHECKS_HOLD].all() else None
