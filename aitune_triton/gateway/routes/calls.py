"""What the routes of OpenAI's and Cohere's APIs share: choosing the model, and passing a request's fields on to it."""

from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

from ..apis import MisfitError, roles_of
from ..errors import ApiError, BadAnswerError, shown
from ..json_values import Array, Arrays, request_arrays
from ..models import Model, Tensor
from ..triton import TritonClient

T = TypeVar("T")

MAX_INT64 = 2**63 - 1
_TYPE_NAMES = {bool: "true or false", int: "a whole number", str: "a string", list: "a list", dict: "an object"}


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the fields that are null, which is how clients send what is not set."""
    return {name: value for name, value in fields.items() if value is not None}


def take(fields: dict[str, Any], name: str, expected: type[T], default: T | None = None) -> T:
    """Removes a field that the route itself handles, and checks its type. Without a default it is required."""
    value = fields.pop(name, default)
    if value is None:
        raise ApiError(f"{name!r} is missing.", name)
    if type(value) is not expected:
        raise ApiError(f"{name!r} must be {_TYPE_NAMES[expected]}.", name)
    return value


def take_choice(fields: dict[str, Any], name: str, choices: tuple[str, ...]) -> str:
    """Removes a field that has one of a few values, of which the first is the default."""
    value = take(fields, name, str, choices[0])
    if value not in choices:
        raise ApiError(f"{name!r} must be one of: {', '.join(choices)}.", name)
    return value


def take_texts(fields: dict[str, Any], name: str, limit: int, advice_on_tokens: str = "") -> list[str]:
    """Removes a field that is a string or a list of them. OpenAI also allows token ids there."""
    if isinstance(fields.get(name), str):
        return [fields.pop(name)]
    texts = take(fields, name, list)
    if texts and type(texts[0]) in (int, list):
        reason = "Token ids are refused, as they would come from another tokeniser than the model's."
        raise ApiError(f"{name!r} must be text. {reason} {advice_on_tokens}".strip(), name)
    if not 1 <= len(texts) <= limit or not all(isinstance(text, str) for text in texts):
        raise ApiError(f"{name!r} must be a string, or a list of 1 to {limit} strings.", name)
    return texts


async def take_model(triton: TritonClient, fields: dict[str, Any], api: str) -> Model:
    """Removes the field `model`, and finds that model. It may be left out if only one has this `api`."""
    if "model" not in fields:
        fitting = [model for model in await triton.entries() if model.api == api]
        if len(fitting) == 1:
            return fitting[0]
    model = await triton.model(take(fields, "model", str))
    if model.api != api:
        raise ApiError(
            f'The model {model.name!r} does not declare api = "{api}". '
            f"It takes plain JSON at /v1/models/{model.name}/predict.",
            "model",
        )
    return model


class ApiCall:
    """One client's request to a model that has an `api`."""

    def __init__(
        self, triton: TritonClient, model: Model, fields: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> None:
        """Checks the `fields` that the route has not taken: the model must take each that is not at its default."""
        self.model = model
        self._triton = triton
        try:
            self.roles = roles_of(model)
        except MisfitError as error:
            raise BadAnswerError(f"The api of the model {model.name!r} needs {error}.") from None
        options = dict(fields)
        self._parameters: dict[str, Any] = {}
        if "cache_salt" in options and "cache_salt" not in model.inputs:
            self._parameters["cache_salt"] = take(options, "cache_salt", str)
        if "seed" in options and "seed" not in model.inputs:
            self._parameters["seed"] = checked_seed(take(options, "seed", int))
        taken = {tensor.path[0] for tensor in model.inputs.values() if tensor not in self.roles.inputs}
        for name in fields:
            if name in options and name not in taken:
                _require_default(name, options.pop(name), defaults, model, sorted(map(str, taken)))
        self._options = request_arrays(options, model)

    async def answer(self, *inputs: Array) -> Arrays:
        """Calls a model that does not stream. `inputs` are those of its roles, in order."""
        answer = await self._triton.infer(self.model, self._with_options(inputs), self._parameters)
        if self.roles.output.name not in answer:
            raise BadAnswerError(f"The model returned no {self.roles.output.name!r}.")
        return answer

    def responses(self, *inputs: Array) -> AsyncIterator[Arrays]:
        """Calls any model, and yields each of its responses."""
        return self._triton.responses(self.model, self._with_options(inputs), self._parameters)

    def _with_options(self, inputs: tuple[Array, ...]) -> Arrays:
        return {tensor.name: array for tensor, array in zip(self.roles.inputs, inputs, strict=True)} | self._options


def _require_default(name: str, value: Any, defaults: Mapping[str, Any], model: Model, taken: list[str]) -> None:
    # In Python, False equals 0.
    if name in defaults and value == defaults[name] and isinstance(value, bool) == isinstance(defaults[name], bool):
        return
    options = f"Its options are: {', '.join(taken)}." if taken else "It has no options."
    message = f"The model {model.name!r} does not take {shown(name)}. {options}"
    raise ApiError(message, name[:200], code="unsupported_parameter")


def checked_seed(seed: int) -> int:
    if abs(seed) > MAX_INT64:
        raise ApiError("'seed' must fit in 64 bits.", "seed")
    return seed


def one_text(response: Arrays, tensor: Tensor | None) -> str:
    """Reads a text output, which may be a list of one. One that the response lacks is empty."""
    if tensor is None or tensor.name not in response:
        return ""
    array = response[tensor.name]
    if array.size > 1:
        raise BadAnswerError(f"The model returned {array.size} texts in {tensor.name!r}, where one was expected.")
    return b"".join(array.flat).decode()
