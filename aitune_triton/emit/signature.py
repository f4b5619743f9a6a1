"""Describes an entry for the gateway, which sees nothing of a repository but the configs."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import BadInputError
from ..gateway.apis import APIS, MisfitError, roles_of
from ..gateway.models import SIGNATURE_PARAMETER, USUAL_SAMPLING_RATE, Form, Model, Tensor
from ..runtime.specs import Field, Interface, Kind, Node
from ..runtime.values.dtypes import DTYPES

Place = tuple[str | int, ...]

_MAX_SAMPLING_RATE = 192_000
_FORMS = {
    Kind.STRING: Form.TEXT,
    Kind.TEXT_ROWS: Form.TEXT,
    Kind.BLOB: Form.FILE,
    Kind.BYTES_ROWS: Form.FILE,
    Kind.JSON_ROWS: Form.JSON,
}


def signature_parameters(interface: Interface) -> dict[str, str]:
    """Returns the `parameters` of the entry's config that the gateway reads."""
    model = _as_model(interface)
    signature: dict[str, Any] = {
        "inputs": {name: _stated(tensor) | {"optional": tensor.optional} for name, tensor in model.inputs.items()},
        "outputs": {name: _stated(tensor) for name, tensor in model.outputs.items()},
    }
    if interface.takes_values_once:
        signature["takes_values_once"] = True
    if interface.api:
        signature["api"] = interface.api
    if interface.api == "transcriptions":
        signature["sampling_rate"] = model.sampling_rate
    return {SIGNATURE_PARAMETER: json.dumps(signature, sort_keys=True)}


def require_known_api(api: object, sampling_rate: object) -> None:
    """Refuses what `model.py` declares, if the gateway cannot follow it."""
    if api is not None and not (isinstance(api, str) and api in APIS):
        raise BadInputError(
            f"model.py sets api to {str(api)[:80]!r}. Set it to one of {', '.join(APIS)}, or rename that variable."
        )
    is_a_rate = type(sampling_rate) is int and 1 <= sampling_rate <= _MAX_SAMPLING_RATE
    if api == "transcriptions" and sampling_rate is not None and not is_a_rate:
        raise BadInputError(f"sampling_rate must be a whole number from 1 to {_MAX_SAMPLING_RATE}, such as 16_000.")


def require_fitting_api(interface: Interface) -> None:
    """Refuses a model whose inputs and outputs are not those of the `api` that it declares."""
    if interface.api is None:
        return
    model = _as_model(interface)
    try:
        roles_of(model)
    except MisfitError as error:
        raise BadInputError(
            f'api = "{interface.api}" needs {error}. The model takes {_listed(model.inputs)}, and returns '
            f"{_listed(model.outputs)}. docs/gateway.md says what each api needs."
        ) from None


def _listed(tensors: dict[str, Tensor]) -> str:
    def described(tensor: Tensor) -> str:
        element = tensor.datatype if tensor.form == Form.NUMBER else tensor.form.value
        return f"{tensor.name} ({element} {list(tensor.shape)})" if tensor.shape else f"{tensor.name} ({element})"

    return ", ".join(map(described, tensors.values()))


def _stated(tensor: Tensor) -> dict[str, Any]:
    stated = {"form": tensor.form.value, "shape": tensor.shape}
    return stated if tensor.path == (tensor.name,) else stated | {"path": tensor.path}


def _as_model(interface: Interface) -> Model:
    """Returns the entry as the gateway's `Model`, with each input's and output's place in the JSON."""
    inputs = {
        name: place
        for parameter, structures in interface.parameters.items()
        for structure in structures
        for name, place in _places(structure, (parameter,))
    }
    outputs = {name: place for structure in interface.results for name, place in _result_places(structure)}
    return Model(
        name="",
        inputs=_tensors(interface.inputs, inputs),
        outputs=_tensors(interface.outputs, outputs),
        max_rows=interface.max_batch_size,
        streams=interface.streams,
        has_sequences=interface.has_sequences,
        api=interface.api,
        sampling_rate=interface.sampling_rate or USUAL_SAMPLING_RATE,
    )


def _tensors(fields: Sequence[Field], places: dict[str, Place]) -> dict[str, Tensor]:
    return {
        field.name: Tensor(
            field.name,
            DTYPES[field.dtype].wire,
            _FORMS.get(field.kind, Form.NUMBER),
            field.shape,
            places.get(field.name, (field.name,)),
            field.optional,
        )
        for field in fields
    }


def _result_places(structure: Node) -> Iterator[tuple[str, Place]]:
    """Yields each output's place in a JSON answer.

    An answer is always an object, so one value and the items of a tuple go by their names on the wire.
    """
    if structure[0] == "sequence":
        for index, child in enumerate(structure[2]):
            yield from _places(child, (f"output_{index}",))
    else:
        yield from _places(structure, ("output",) if structure[0] == "leaf" else ())


def _places(structure: Node, place: Place) -> Iterator[tuple[str, Place]]:
    """Yields the name of each leaf, with the keys and positions that lead to it."""
    if structure[0] == "leaf":
        yield structure[1], place
    elif structure[0] == "sequence":
        for index, child in enumerate(structure[2]):
            yield from _places(child, (*place, index))
    elif structure[0] in ("mapping", "dataclass", "frame"):
        for key, child in structure[2]:
            yield from _places(child, (*place, str(key)))
