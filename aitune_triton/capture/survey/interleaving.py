"""Finds out whether requests can take turns without seeing each other."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from ...checks.comparison import Compare
from ...records.capture import UserModel
from ...records.stored_calls import EntryCall
from ...runtime.values.merging import answer_alone
from ...runtime.values.wire import Arrays
from ...runtime.worker.interleaving.shared_state import SharedState

_MOST_CALLS = 2


def why_not_interleaved(
    model: UserModel, answer: Callable[[Arrays], Arrays], calls: Sequence[EntryCall], compare: Compare
) -> str | None:
    """On a model that has been called before. Each call is made as the server would: in a new thread, then undone."""
    state = SharedState(model.pipeline, model.namespaces.values())
    for call in () if state.obstacle else calls[:_MOST_CALLS]:
        with ThreadPoolExecutor(1) as thread:
            outcome = thread.submit(answer_alone, call.request, answer).result()
        obstacle = SharedState(model.pipeline, model.namespaces.values()).obstacle or state.written_in_place()
        state.take_changes()
        if obstacle:
            return obstacle
        if isinstance(outcome, Exception) or compare(call.answer, outcome).problem:
            return "its code does not give the same answer in a thread of its own"
    return state.obstacle
