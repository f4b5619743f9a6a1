"""Reads the samples of the user's `accuracy_gate`, and has PyTorch answer them."""

import itertools
from collections.abc import Iterator

from ...checks.comparison import compare
from ...checks.evaluation import Evaluation
from ...errors import BadInputError, user_code
from ...records.stored_calls import SEED, EntryCall
from ...records.survey import Survey
from ...records.tolerance import Tolerance
from ...records.user_model import UserModel
from ...runtime.accuracy_gate import AccuracyGate
from ...runtime.specs import Interface
from ...runtime.values.refusal import RefusedError
from ...runtime.values.streams import joined
from ...runtime.values.wire import Arrays, count_rows, request_from_wire, to_wire
from .samples import MAX_SAMPLES, as_requests, each_sample
from .sequence_samples import each_sequence


def evaluate_in_pytorch(model: UserModel, gate: AccuracyGate, survey: Survey, calibrates: bool) -> Evaluation:
    """Runs the gate on PyTorch's answers. If the build `calibrates` a lower precision, the samples must be held out."""
    interface, calls = survey.interface, []
    known = [call.request for call in survey.calls if call.is_sample and calibrates]
    for number, request in enumerate(_requests(model, gate, survey), 1):
        origin = f"sample {number} of accuracy_gate"
        if any(not compare(seen, request, Tolerance(0, 0)).problem for seen in known):
            raise BadInputError(f"The build calibrates on {origin}, as sample_inputs() has it too. Keep the two apart.")
        with user_code(f"on {origin}"):
            calls.append(EntryCall(request, model.pipeline.answer(request, interface, SEED), origin))
    if not calls:
        raise BadInputError("accuracy_gate has no samples.")
    evaluation = Evaluation(gate, calls, interface, model.pipeline.classes)
    if not evaluation.of_pytorch.passed:
        raise BadInputError(f"PyTorch itself fails accuracy_gate: {evaluation.of_pytorch.describe()}.")
    return evaluation


def _requests(model: UserModel, gate: AccuracyGate, survey: Survey) -> Iterator[Arrays]:
    """Yields the samples of `accuracy_gate` as the server would read them. A sequence's calls are joined into one.

    Raises `BadInputError` if there are too many, or if the server would refuse one.
    """
    interface = survey.interface
    with user_code("while the samples of accuracy_gate were read"):
        samples = gate.samples()
    try:
        given = itertools.islice(each_sample(samples), MAX_SAMPLES + 1)
        if interface.has_sequences:
            sequences = (as_requests(model.pipeline, calls, interface) for calls in each_sequence(given))
        else:
            sequences = (iter([request]) for request in as_requests(model.pipeline, given, interface))
        for number, requests in enumerate(sequences, 1):
            if number > MAX_SAMPLES:
                raise BadInputError(f"There are more than {MAX_SAMPLES} samples.")
            served = [_as_served(request, number, interface) for request in requests]
            yield joined(served) if interface.has_sequences else served[0]
    except BadInputError as error:
        error.args = (f"In accuracy_gate: {error}",)
        raise


def _as_served(request: Arrays, number: int, interface: Interface) -> Arrays:
    try:
        if 0 < interface.accepted_rows < count_rows(request):
            raise RefusedError(f"it has more than {interface.accepted_rows} rows")
        return request_from_wire(to_wire(request, interface.max_batch_size > 0), interface)
    except RefusedError as error:
        raise BadInputError(f"The server would refuse sample {number}: {error}.") from None
