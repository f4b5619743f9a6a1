"""Sends stored calls to a server, alone and concurrently, and compares the answers with PyTorch's."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from ..comparison import Compare
from ..errors import CheckFailedError
from ..results.manifest import Manifest
from ..results.report import Validation
from ..runtime.dtypes import DTYPES, dtype_name
from ..runtime.wire import Arrays, to_wire, wire_shape
from ..stored_calls import SEED, EntryCall

_CLIENTS = 8
_REQUEST_SECONDS = 1800


def send(client: Any, manifest: Manifest, request: Arrays) -> Arrays:
    inputs = []
    for name, array in to_wire(request, manifest.interface.max_batch_size > 0).items():
        inputs.append(triton.InferInput(name, list(array.shape), DTYPES[dtype_name(array.dtype)].wire))
        inputs[-1].set_data_from_numpy(array)
    parameters = {"seed": SEED} if manifest.interface.seeded else None
    reply = client.infer(manifest.name, inputs, parameters=parameters, client_timeout=_REQUEST_SECONDS)
    return {output.name: reply.as_numpy(output.name) for output in reply.get_response().outputs}


def check_answers(url: str, manifest: Manifest, calls: Sequence[EntryCall], judge: Compare) -> Validation:
    with triton.InferenceServerClient(url) as client:
        try:
            if not client.is_model_ready(manifest.name, client_timeout=30):
                raise CheckFailedError(f"The server at {url} has no ready model named {manifest.name!r}.")
        except InferenceServerException as error:
            raise CheckFailedError(
                f"No answer from {url} ({error.message()}). Give the host:port of Triton's gRPC."
            ) from None

        def ask(call: EntryCall) -> Arrays | InferenceServerException:
            try:
                return send(client, manifest, call.request)
            except InferenceServerException as error:
                return error

        # Twice each, so that every call has a neighbour that it can be merged with.
        crowd = [call for call in calls for _ in range(2 if manifest.interface.max_batch_size else 1)]
        failures: dict[str, None] = {}
        refused: dict[str, None] = {}
        largest = 0.0
        for how, batch, clients in (("alone", calls, 1), ("among others", crowd, _CLIENTS)):
            with ThreadPoolExecutor(clients) as pool:
                for call, answer in zip(batch, pool.map(ask, batch), strict=True):
                    if not isinstance(answer, InferenceServerException):
                        difference = judge(call.answer, _as_expected(answer, call.answer, manifest))
                        largest = max(largest, difference.largest)
                        failures |= {f"{call.origin}, {how}: {difference.problem}": None} if difference.problem else {}
                    elif call.promised:
                        failures[f"{call.origin}, {how}: {answer.message()}"] = None
                    else:
                        refused[f"{call.origin}: {answer.message()}"] = None
        statistics = client.get_inference_statistics().model_stats
    executions = {model.name: model.execution_count for model in statistics if model.name in manifest.models}
    return Validation(len(calls) + len(crowd), tuple(refused), tuple(failures), largest, executions)


def _as_expected(answer: Arrays, expected: Arrays, manifest: Manifest) -> Arrays:
    """Without the axes that only the wire has."""
    batches = manifest.interface.max_batch_size > 0
    fitting = (n for n in expected if n in answer and answer[n].shape == wire_shape(expected[n].shape, batches))
    return answer | {name: answer[name].reshape(expected[name].shape) for name in fitting}
