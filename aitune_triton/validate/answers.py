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
_MAX_SHOWN = 5


def check_answers(entry: Entry, calls: Sequence[EntryCall], judge: Judge, crowded: bool = True) -> Validation:
    """Sends each call alone and then, if `crowded`, among others. Returns how the answers compare with PyTorch's."""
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

        crowd = _crowd(calls, entry.interface.max_batch_size) if crowded else []
        failures: dict[str, None] = {}
        refused: dict[str, None] = {}
        largest, answered, with_other_tokens = 0.0, 0, 0
        for how, batch, clients in (("alone", calls, 1), ("among others", crowd, CLIENTS)):
            with ThreadPoolExecutor(clients) as pool:
                for call, answer in zip(batch, pool.map(ask, batch), strict=True):
                    if not isinstance(answer, InferenceServerException):
                        difference = judge(call.answer, as_expected(answer, call.answer, batches))
                        largest, answered = max(largest, difference.largest), answered + 1
                        if difference.problem:
                            failures[f"{call.origin}, {how}: {difference.problem}"] = None
                        with_other_tokens += difference.has_other_tokens
                    elif call.must_answer or not is_refusal(answer):
                        failures[f"{call.origin}, {how}: {answer.message()}"] = None
                    else:
                        refused[f"{call.origin}: {answer.message()}"] = None
        executions = {name: model.execution_count for name, model in entry.statistics(client).items()}
    share = judge.tolerance.min_equal_share if judge.tolerance else None
    if share is not None and (equal := answered - with_other_tokens) < int(share * answered):
        failures[f"only {equal} of {answered} have PyTorch's tokens, which near ties do not explain"] = None
    compares_values = judge.tolerance is not None or judge.accept is not None
    return Validation(
        answered,
        tuple(refused),
        tuple(failures),
        largest,
        executions,
        compares_values=compares_values,
        with_other_tokens=with_other_tokens,
    )


def _crowd(calls: Sequence[EntryCall], max_batch_size: int) -> list[EntryCall]:
    """Lists the calls to send concurrently. One that fits a batch twice is sent twice, to have a neighbour there."""
    crowd = []
    for call in calls:
        if not call.is_beyond:
            crowd += [call, call] if 2 * count_rows(call.request) <= max_batch_size else [call]
    return crowd


def require_right(validation: Validation) -> None:
    """Raises if any served answer was wrong."""
    if failures := validation.failures:
        lines = [f"{len(failures)} served answers are not PyTorch's:", *failures[:_MAX_SHOWN]]
        raise CheckFailedError("\n  ".join(lines))


def as_expected(answer: Arrays, expected: Arrays, batches: bool) -> Arrays:
    """Returns an answer in the shapes of the expected one, without the axes that only the wire has."""
    fitting = (n for n in expected if n in answer and answer[n].shape == wire_shape(expected[n].shape, batches))
    return answer | {name: answer[name].reshape(expected[name].shape) for name in fitting}
