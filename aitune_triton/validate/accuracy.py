"""Holds a live server to the user's `accuracy_gate`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tritonclient.utils import InferenceServerException

from ..checks.evaluation import Evaluation
from ..errors import CheckFailedError
from ..records.report import Validation
from ..records.stored_calls import EntryCall
from ..runtime.values.wire import Arrays
from ..server.entry import Entry
from .answers import CLIENTS, as_expected


def with_accuracy(validation: Validation, entry: Entry, evaluation: Evaluation) -> Validation:
    """Adds the gate's score on the live server. Several clients send its samples, so that they are batched."""
    with entry.connect() as client, ThreadPoolExecutor(CLIENTS) as pool:

        def ask(call: EntryCall) -> Arrays:
            try:
                return as_expected(entry.send(client, call.request), call.answer, entry.interface.max_batch_size > 0)
            except InferenceServerException as error:
                raise CheckFailedError(f"The server did not answer {call.origin}: {error.message()}") from None

        accuracy = evaluation.score(list(pool.map(ask, evaluation.calls)))
    failures = validation.failures if accuracy.passed else (accuracy.describe(), *validation.failures)
    return replace(validation, accuracy=accuracy, failures=failures)
