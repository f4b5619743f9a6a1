"""Shows that the graph of a prompt's later chunks gives, at each position, what a decode step gives there."""

from collections.abc import Callable, Sequence

from ..errors import AttemptFailedError
from ..runtime.graphs.guard import Guard, Runner, Tensors, input_name
from ..runtime.graphs.lookahead import MAX_GUESSES, LookaheadRunner, StepsAhead
from ..runtime.specs import Chunking, Contract
from .exported_graph import ExportedGraph

_COMPARED_PLACES = (0, 1, MAX_GUESSES)


def find_step_graph(graphs: Sequence[ExportedGraph], chunking: Chunking) -> int:
    """Returns the place of the graph that takes what a later chunk does, but a single token."""
    later = graphs[chunking.graph]
    for place, step in enumerate(graphs):
        kinds = {(g.group.enter_state, g.contract.signature, g.contract.constants) for g in (step, later)}
        if len(kinds) > 1 or not _takes_one_token(step.contract, chunking):
            continue
        _require_no_other_inputs_or_outputs(step.contract, later.contract, chunking)
        if set(map(input_name, {*step.inspected_inputs, *later.inspected_inputs})).intersection(chunking.tokens):
            raise AttemptFailedError("the code compares or counts the values of a step's tokens")
        return place
    raise AttemptFailedError("no graph takes a single token after such a prompt")


def _takes_one_token(contract: Contract, chunking: Chunking) -> bool:
    ranges = dict(zip(map(input_name, contract.tensor_names), contract.ranges, strict=True))
    return all(ranges[name][1] == (1, 1) for name in chunking.tokens)


def _require_no_other_inputs_or_outputs(step: Contract, later: Contract, chunking: Chunking) -> None:
    if set(map(input_name, step.tensor_names)) != {*chunking.tokens, *chunking.masks, *dict(chunking.cache).values()}:
        raise AttemptFailedError("a step takes more than its token and the cache")
    if step.value_checks or step.outcome.outputs != later.outcome.outputs:
        raise AttemptFailedError("a step has checks or outputs of its own")


def prove_lookahead(
    runner: LookaheadRunner,
    step_graph: tuple[Contract, Runner],
    prompt: Tensors,
    cache: Tensors,
    agree: Callable[[Tensors, Tensors], bool],
) -> None:
    """Compares steps at the start, the middle and the end of a prompt, whose `cache` is given by its outputs' names."""
    chunking, (contract, run_step) = runner.chunking, step_graph
    length = prompt[chunking.tokens[0]].shape[1]

    def tokens(start: int, count: int) -> Tensors:
        return {name: prompt[name][:, start : start + count] for name in chunking.tokens}

    for start in (2, length // 2, length - MAX_GUESSES - 1):
        earlier = {output: tensor.narrow(chunking.axis, 0, start) for output, tensor in cache.items()}
        ahead = None
        for place in range(MAX_GUESSES + 1):
            step = tokens(start + place, 1) | {name: prompt[name][:, : start + place + 1] for name in chunking.masks}
            step |= {name: earlier[output] for output, name in chunking.cache}
            if ahead is None:
                feed = runner.feed_for(step, tokens(start + 1, MAX_GUESSES))
                if not (feed and (outputs := runner.run(feed))):
                    raise AttemptFailedError("its graph gives no result for each of several tokens")
                ahead = StepsAhead(chunking, feed, outputs)
            answer = ahead.answer(step)
            earlier = {output: answer[output] for output in cache}
            if place in _COMPARED_PLACES and not (Guard(contract).takes_feed(step) and agree(run_step(step), answer)):
                raise AttemptFailedError("several tokens at once give other outputs than one at a time")
