"""Finds out whether requests can take turns without seeing each other."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ...checks.comparison import Compare
from ...records.stored_calls import EntryCall
from ...records.user_model import UserModel
from ...runtime.state.snapshot import Snapshot
from ...runtime.values.merging import answer_alone
from ...runtime.values.wire import Arrays


def why_not_interleaved(
    model: UserModel, answer: Callable[[Arrays], Arrays], call: EntryCall, compare: Compare
) -> str | None:
    """Makes a call as the server would, in a thread of its own, and looks at what all requests would share."""
    with ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(answer_alone, call.request, answer).result()
    if path := Snapshot(model.pipeline.model, model.namespaces, in_full=()).shared_resource:
        return f"all of them would use {path!r}, which is an iterator, an open file or a means of concurrency"
    if isinstance(outcome, Exception) or compare(call.answer, outcome).problem:
        return "the code does not give the same answer in a thread of its own"
    return None
