"""Plain JSON in and out, for any model."""

import re
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import Response

from ..bodies import event_stream, form_value, is_form, json_response, read_form, read_object
from ..errors import ApiError, shown
from ..json_values import answer_object, request_arrays
from ..messages import Parameters
from ..models import Model
from ..triton import TritonClient
from .calls import MAX_INT64, checked_seed

SEQUENCE_FLAGS = ("sequence_start", "sequence_end")

_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,19}")


async def predict(request: Request) -> Response:
    """Calls the model in the URL with a JSON or form body. Answers in JSON, or with events if the model streams."""
    triton: TritonClient = request.state.triton
    model = await triton.model(request.path_params["name"])
    if any(tensor.datatype == "BF16" for tensor in (*model.inputs.values(), *model.outputs.values())):
        raise ApiError("The gateway does not carry BF16. Call Triton itself.", status=HTTPStatus.NOT_IMPLEMENTED)
    query = dict(request.query_params)
    version = query.pop("version", "")
    parameters = _parameters(query, model)
    if is_form(request):
        parts = await read_form(request)
        fields = {name: form_value(name, values, model.inputs.get(name)) for name, values in parts.items()}
    else:
        fields = await read_object(request)
    arrays = request_arrays(fields, model)
    if model.streams:
        responses = triton.responses(model, arrays, parameters, version)
        return await event_stream(answer_object(response, model) async for response in responses)
    return json_response(answer_object(await triton.infer(model, arrays, parameters, version), model))


def _parameters(query: dict[str, str], model: Model) -> Parameters:
    """Reads Triton's parameters from the URL's query, where no input's name can clash with them."""
    parameters: dict[str, bool | int | str] = {}
    if "seed" in query:
        if not _WHOLE_NUMBER.fullmatch(query["seed"]):
            raise ApiError("'seed' must be a whole number.", "seed")
        parameters["seed"] = checked_seed(int(query.pop("seed")))
    if model.has_sequences:
        parameters["sequence_id"] = _sequence_id(query.pop("sequence_id", ""))
        for name in SEQUENCE_FLAGS:
            flag = query.pop(name, "false").lower()
            if flag not in ("true", "false", "1", "0"):
                raise ApiError(f"{name!r} must be true or false.", name)
            parameters[name] = flag in ("true", "1")
    for name in query:
        raise ApiError(f"The model {model.name!r} takes no {shown(name)} in the URL.", name[:200])
    return parameters


def _sequence_id(text: str) -> int | str:
    """Gives a number where it is one, so that the sequence is the same as over Triton's own protocols."""
    if text in ("", "0"):
        raise ApiError(
            "This model keeps state. Add ?sequence_id=ID (not 0) to the URL, with sequence_start=true on the first "
            "request and sequence_end=true on the last.",
            "sequence_id",
        )
    return int(text) if _WHOLE_NUMBER.fullmatch(text) and 0 < int(text) <= MAX_INT64 else text
