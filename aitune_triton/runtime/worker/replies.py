"""Answers the decode steps of a request that is alone from an earlier call, where that guessed their tokens.

A guess only decides what is computed early. A step gets such an answer only if all its inputs are those assumed.
"""

import weakref
from dataclasses import dataclass

from ..graphs.lookahead import MAX_GUESSES, LookaheadRunner, StepsAhead, cached_positions
from ..graphs.tensors import Runner, Tensors
from ..state.frozen import FrozenState
from .guesses import Guesser
from .tally import Metric, Tally
from .tasks import RequestTask
from .turns import Turns


@dataclass
class _Reply:
    """What is known of the text that a request is generating."""

    guesser: Guesser
    ahead: StepsAhead | None = None


class Replies:
    """Looks ahead for one graph of steps, up to `most` positions.

    `later_state` is what the graph that looks ahead has frozen, if that is more than the proxy has checked.
    """

    def __init__(
        self, turns: Turns, tally: Tally, runner: LookaheadRunner, most: int, later_state: FrozenState | None
    ) -> None:
        self._turns = turns
        self._tally = tally
        self._runner = runner
        self._chunking = runner.chunking
        self._most = most
        self._later_state = later_state
        self._replies: weakref.WeakKeyDictionary[RequestTask, _Reply] = weakref.WeakKeyDictionary()
        for outcome in ("computed", "used"):
            tally.add(Metric.GUESSES, 0, outcome=outcome)

    def around_prompts(self, run: Runner) -> Runner:
        """Returns a runner that also notes each prompt, as the text to guess from."""

        def run_prompt(feed: Tensors) -> Tensors:
            if (task := self._turns.raise_if_stopped()) and self._is_one_whole_row(feed, 0):
                self._replies[task] = _Reply(Guesser({name: feed[name] for name in self._chunking.tokens}))
            return run(feed)

        return run_prompt

    def around_steps(self, run: Runner) -> Runner:
        """Returns a runner that leaves to `run` only the steps which it cannot answer."""
        return lambda feed: self._answer(feed) or run(feed)

    def _answer(self, step: Tensors) -> Tensors | None:
        task = self._turns.raise_if_stopped()
        reply = self._replies.get(task) if task else None
        if reply is None or not self._is_one_whole_row(step, cached_positions(self._chunking, step)):
            return None
        reply.guesser.follow(step)
        ahead, reply.ahead = reply.ahead, None
        if ahead and ahead.has(step):
            self._tally.add(Metric.GUESSES, outcome="used")
        elif self._turns.has_company:  # A batch shares the reading of the weights with no guess.
            return None
        else:
            guesses = reply.guesser.guess(MAX_GUESSES)
            ahead = self._look_ahead(step, guesses) if guesses else None
        answer = ahead.answer(step) if ahead else None
        reply.ahead = ahead
        return answer

    def _look_ahead(self, step: Tensors, guesses: Tensors) -> StepsAhead | None:
        if cached_positions(self._chunking, step) + MAX_GUESSES >= self._most:
            return None
        feed = self._runner.feed_for(step, guesses)
        if feed is None or (self._later_state and self._later_state.has_changed()):
            return None
        outputs = self._turns.call(self._runner.run, feed)
        self._tally.add(Metric.GUESSES, MAX_GUESSES, outcome="computed")
        return StepsAhead(self._chunking, feed, outputs) if outputs else None

    def _is_one_whole_row(self, feed: Tensors, cached: int) -> bool:
        """Tells whether a call has one row, with masks that show all its positions."""
        tokens, masks = ([feed[name] for name in names] for names in (self._chunking.tokens, self._chunking.masks))
        if any(len(tensor) != 1 for tensor in tokens):
            return False
        return all(mask.shape == (1, cached + tokens[0].shape[1]) and (mask == 1).all() for mask in masks)
