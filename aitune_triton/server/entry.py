"""An entry model on a live server, as a client sees it."""

from dataclasses import dataclass
from typing import Any

import tritonclient.grpc as triton

from ..records.stored_calls import SEED
from ..runtime.specs import Interface
from ..runtime.values.dtypes import DTYPES, dtype_name
from ..runtime.values.wire import Arrays, to_wire

_REQUEST_SECONDS = 1800


@dataclass(frozen=True)
class Entry:
    url: str
    name: str
    version: int
    interface: Interface
    models: tuple[str, ...]
    """Itself and its parts."""

    def connect(self) -> Any:
        return triton.InferenceServerClient(self.url)

    def send(self, client: Any, request: Arrays) -> Arrays:
        inputs = []
        for name, array in to_wire(request, self.interface.max_batch_size > 0).items():
            inputs.append(triton.InferInput(name, list(array.shape), DTYPES[dtype_name(array.dtype)].wire))
            inputs[-1].set_data_from_numpy(array)
        parameters = {"seed": SEED} if self.interface.seeded else None
        reply = client.infer(
            self.name, inputs, str(self.version), parameters=parameters, client_timeout=_REQUEST_SECONDS
        )
        return {output.name: reply.as_numpy(output.name) for output in reply.get_response().outputs}

    def statistics(self, client: Any) -> dict[str, Any]:
        """Triton's running totals, by model."""
        return {
            model.name: model
            for model in client.get_inference_statistics().model_stats
            if model.name in self.models and (model.name != self.name or model.version == str(self.version))
        }
