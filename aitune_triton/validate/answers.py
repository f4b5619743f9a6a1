"""Sends stored calls to a server, alone and concurrently, and compares the answers with PyTorch's."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tritonclient.utils import InferenceServerException

from ..checks.comparison import Judge
from ..errors import CheckFailedError
from ..records.report import Validation
from ..records.stored_calls import EntryCall
from ..runtime.values.wire import Arrays, count_rows, wire_shape
from ..server.entry import Entry, is_refusal

CLIENTS = 8
_MOST_SHOWN = 5


def check_answers(entry: Entry, calls: Sequence[EntryCall], judge: Judge, crowded: bool = True) -> Validation:
    url, batches = entry.url, entry.interface.max_batch_size > 0
    with entry.connect() as client:
        try:
            if not client.is_model_ready(entry.name, str(entry.version), client_timeout=30):
                raise CheckFailedError(
                    f"The server at {url} has no ready model {entry.name!r}, version {entry.version}."
                )
        except InferenceServerException as error:
            raise CheckFailedError(
                f"No answer from {url} ({error.message()}). Give the host:port of Triton's gRPC."
            ) from None

        def ask(call: EntryCall) -> Arrays | InferenceServerException:
            try:
                return entry.send(client, call.request)
            except InferenceServerException as error:
                return error

        # Twice each where two fit in a batch, so that it has a neighbour that it can be merged with.
        half = entry.interface.max_batch_size // 2
        usual = [call for call in calls if not call.is_beyond]
        crowd = [call for call in usual for _ in range(crowded * (1 + (count_rows(call.request) <= half)))]
        failures: dict[str, None] = {}
        refused: dict[str, None] = {}
        largest, answered = 0.0, 0
        for how, batch, clients in (("alone", calls, 1), ("among others", crowd, CLIENTS)):
            with ThreadPoolExecutor(clients) as pool:
                for call, answer in zip(batch, pool.map(ask, batch), strict=True):
                    if not isinstance(answer, InferenceServerException):
                        difference = judge(call.answer, as_expected(answer, call.answer, batches))
                        largest, answered = max(largest, difference.largest), answered + 1
                        failures |= {f"{call.origin}, {how}: {difference.problem}": None} if difference.problem else {}
                    elif call.must_answer or not is_refusal(answer):
                        failures[f"{call.origin}, {how}: {answer.message()}"] = None
                    else:
                        refused[f"{call.origin}: {answer.message()}"] = None
        executions = {name: model.execution_count for name, model in entry.statistics(client).items()}
    compares_values = judge.tolerance is not None or judge.accept is not None
    return Validation(answered, tuple(refused), tuple(failures), largest, executions, compares_values=compares_values)


def require_right(validation: Validation) -> None:
    if failures := validation.failures:
        lines = [f"{len(failures)} served answers are not PyTorch's:", *failures[:_MOST_SHOWN]]
        raise CheckFailedError("\n  ".join(lines))


def as_expected(answer: Arrays, expected: Arrays, batches: bool) -> Arrays:
    """Without the axes that only the wire has."""
    fitting = (n for n in expected if n in answer and answer[n].shape == wire_shape(expected[n].shape, batches))
    return answer | {name: answer[name].reshape(expected[name].shape) for name in fitting}
