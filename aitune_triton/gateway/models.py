"""What the gateway knows of a Triton model, all of which comes from its config."""

import enum
import json
from dataclasses import dataclass
from typing import Any

SIGNATURE_PARAMETER = "aitune_signature"
"""In an entry's config: a JSON object that says what its tensors stand for. Later releases may only add keys."""

USUAL_SAMPLING_RATE = 16_000


class Form(enum.Enum):
    """What each element of a tensor stands for."""

    NUMBER = "number"
    TEXT = "text"
    FILE = "file"
    JSON = "json"


@dataclass(frozen=True)
class Tensor:
    """An input or output, as the model's Python code sees it."""

    name: str
    datatype: str
    """As Triton's protocol names it."""
    form: Form
    shape: tuple[int, ...]
    """With the batch axis; -1 is any size, and no axis at all is a single value."""
    path: tuple[str | int, ...]
    """Its place in a request or an answer: the keys of objects, and the positions in lists."""
    optional: bool = False

    @property
    def is_float(self) -> bool:
        return self.datatype.startswith("FP")

    @property
    def is_integer(self) -> bool:
        return "INT" in self.datatype


@dataclass(frozen=True)
class Model:
    """A model that clients can call."""

    name: str
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    max_rows: int = 0
    """0: it does not batch."""
    streams: bool = False
    has_sequences: bool = False
    api: str | None = None
    sampling_rate: int = USUAL_SAMPLING_RATE
    takes_values_once: bool = False
    """It batches, and still a value of the whole request need not be repeated for each row."""


def model_of(config: Any) -> Model:
    """Reads a `ModelConfig`. Without a signature, as in other people's models, the tensors are taken as they are."""
    from tritonclient.grpc.model_config_pb2 import DataType  # Tuning imports this file, and needs no client.

    signature = {}
    if SIGNATURE_PARAMETER in config.parameters:
        signature = json.loads(config.parameters[SIGNATURE_PARAMETER].string_value)
    batch_axis = (-1,) if config.max_batch_size else ()

    def tensor_of(port: Any, stated: dict[str, Any]) -> Tensor:
        datatype = DataType.Name(port.data_type).removeprefix("TYPE_").replace("STRING", "BYTES")
        return Tensor(
            name=port.name,
            datatype=datatype,
            form=Form(stated.get("form", "text" if datatype == "BYTES" else "number")),
            shape=tuple(stated.get("shape", (*batch_axis, *port.dims))),
            path=tuple(stated.get("path", [port.name])),
            optional=stated.get("optional", getattr(port, "optional", False)),
        )

    inputs, outputs = signature.get("inputs", {}), signature.get("outputs", {})
    return Model(
        name=config.name,
        inputs={port.name: tensor_of(port, inputs.get(port.name, {})) for port in config.input},
        outputs={port.name: tensor_of(port, outputs.get(port.name, {})) for port in config.output},
        max_rows=config.max_batch_size,
        streams=config.model_transaction_policy.decoupled,
        has_sequences=config.HasField("sequence_batching"),
        api=signature.get("api"),
        sampling_rate=signature.get("sampling_rate", USUAL_SAMPLING_RATE),
        takes_values_once=signature.get("takes_values_once", False),
    )
