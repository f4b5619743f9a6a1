"""`/v1/chat/completions` and `/v1/completions`."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from ..apis import FINISH_REASON, TOKEN_COUNTS
from ..bodies import event_stream, json_response, read_object
from ..errors import ApiError
from ..json_values import Array, to_array
from ..models import Model
from .calls import ApiCall, one_text, take, take_model, take_texts, without_nulls

MAX_PROMPTS = 128

_SHARED_DEFAULTS = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}
_COMPLETION_DEFAULTS = _SHARED_DEFAULTS | {"best_of": 1, "echo": False, "max_tokens": 16}
_CHAT_DEFAULTS = _SHARED_DEFAULTS | {
    "logprobs": False,
    "metadata": {},
    "modalities": ["text"],
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "service_tier": "auto",
    "store": False,
    "tool_choice": "none",
    "tools": [],
}


class _Generation:
    """The text for one prompt. Its counts and its reason to finish are known once all pieces have been read."""

    def __init__(self, call: ApiCall, prompt: Array, max_tokens: int | None) -> None:
        self._call = call
        self._prompt = prompt
        self._max_tokens = max_tokens
        self._stated_reason = ""
        self._piece_count = 0
        self.counts: dict[str, int] = {}

    async def pieces(self) -> AsyncIterator[str]:
        reason = self._call.model.outputs.get(FINISH_REASON)
        async for response in self._call.responses(self._prompt):
            self.counts |= {name: int(response[name].sum()) for name in TOKEN_COUNTS if name in response}
            self._stated_reason = one_text(response, reason) or self._stated_reason
            if piece := one_text(response, self._call.roles.output):
                self._piece_count += 1
                yield piece

    async def text(self) -> str:
        return "".join([piece async for piece in self.pieces()])

    @property
    def finish_reason(self) -> str:
        if self._stated_reason:
            return self._stated_reason
        # Where a stream does not count its tokens, each piece took at least one.
        tokens = self.counts.get("completion_tokens", self._piece_count if self._call.model.streams else 0)
        return "length" if self._max_tokens is not None and tokens >= self._max_tokens else "stop"


class _Completion:
    """A request to either route, with one generation for each of its prompts."""

    def __init__(self, call: ApiCall, prompts: list[Array], max_tokens: int | None, id_prefix: str) -> None:
        self.generations = [_Generation(call, prompt, max_tokens) for prompt in prompts]
        self._head = {"id": f"{id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": call.model.name}

    def body(self, kind: str, choices: list[dict[str, Any]], has_usage: bool = False) -> dict[str, Any]:
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage() if has_usage else None}

    def _usage(self) -> dict[str, int]:
        counts = {name: sum(made.counts.get(name, 0) for made in self.generations) for name in TOKEN_COUNTS}
        return counts | {"total_tokens": sum(counts.values())}


async def chat(request: Request) -> Response:
    fields = without_nulls(await read_object(request))
    model = await take_model(request.state.triton, fields, "chat")
    messages = [_plain_message(message) for message in take(fields, "messages", list)]
    if not messages:
        raise ApiError("'messages' is empty.", "messages")
    is_streamed, streams_usage = _take_streaming(fields)
    max_tokens = _adapt_options(fields, model)
    call = ApiCall(request.state.triton, model, fields, _CHAT_DEFAULTS)
    completion = _Completion(call, [to_array(messages, call.roles.inputs[0])], max_tokens, "chatcmpl")
    if is_streamed:
        return await event_stream(_chat_chunks(completion, streams_usage))
    (generation,) = completion.generations
    message = {"role": "assistant", "content": await generation.text(), "refusal": None}
    choices = [_choice(0, generation.finish_reason, message=message)]
    return json_response(completion.body("chat.completion", choices, has_usage=True))


async def _chat_chunks(completion: _Completion, streams_usage: bool) -> AsyncIterator[dict[str, Any]]:
    kind, (generation,) = "chat.completion.chunk", completion.generations
    opening = {"role": "assistant", "content": ""}
    async for piece in generation.pieces():
        yield completion.body(kind, [_choice(0, None, delta=opening | {"content": piece})])
        opening = {}
    yield completion.body(kind, [_choice(0, generation.finish_reason, delta=opening)])
    if streams_usage:
        yield completion.body(kind, [], has_usage=True)


async def completions(request: Request) -> Response:
    fields = without_nulls(await read_object(request))
    model = await take_model(request.state.triton, fields, "completions")
    texts = take_texts(fields, "prompt", MAX_PROMPTS)
    is_streamed, streams_usage = _take_streaming(fields)
    max_tokens = _adapt_options(fields, model)
    call = ApiCall(request.state.triton, model, fields, _COMPLETION_DEFAULTS)
    (tensor,) = call.roles.inputs
    prompts = [to_array([text] if tensor.shape else text, tensor) for text in texts]
    completion = _Completion(call, prompts, max_tokens, "cmpl")
    if is_streamed:
        return await event_stream(_completion_chunks(completion, streams_usage))
    choices = []
    for index, generation in enumerate(completion.generations):
        text = await generation.text()
        choices.append(_choice(index, generation.finish_reason, text=text))
    return json_response(completion.body("text_completion", choices, has_usage=True))


async def _completion_chunks(completion: _Completion, streams_usage: bool) -> AsyncIterator[dict[str, Any]]:
    kind = "text_completion"
    for index, generation in enumerate(completion.generations):
        async for piece in generation.pieces():
            yield completion.body(kind, [_choice(index, None, text=piece)])
        yield completion.body(kind, [_choice(index, generation.finish_reason, text="")])
    if streams_usage:
        yield completion.body(kind, [], has_usage=True)


def _choice(index: int, finish_reason: str | None, **content: Any) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _take_streaming(fields: dict[str, Any]) -> tuple[bool, bool]:
    """Returns whether to stream, and whether the stream ends with `usage`."""
    options = without_nulls(take(fields, "stream_options", dict, {}))
    streams_usage = take(options, "include_usage", bool, False)
    if any(options.values()):
        raise ApiError("Of 'stream_options', only 'include_usage' is supported.", "stream_options")
    return take(fields, "stream", bool, False), streams_usage


def _adapt_options(fields: dict[str, Any], model: Model) -> int | None:
    """Brings the options that clients send in several forms into the one that the model takes. Returns `max_tokens`."""
    if take(fields, "n", int, 1) != 1:
        raise ApiError("'n' must be 1. Send one request for each answer.", "n")
    _adapt_stop(fields, model)
    given = [name for name in ("max_tokens", "max_completion_tokens") if name in fields]
    limits = {take(fields, name, int) for name in given}
    if not limits:
        return None
    if len(limits) > 1:
        raise ApiError("'max_tokens' and 'max_completion_tokens' differ. Send one of them.", given[0])
    if (limit := limits.pop()) < 1:
        raise ApiError(f"{given[0]!r} must be at least 1.", given[0])
    fields[next((name for name in ("max_tokens", "max_completion_tokens") if name in model.inputs), given[0])] = limit
    return limit


def _adapt_stop(fields: dict[str, Any], model: Model) -> None:
    stop = fields.pop("stop", [])
    stops = stop if isinstance(stop, list) else [stop]
    takes_one_string = "stop" in model.inputs and not model.inputs["stop"].shape
    if stops:
        fields["stop"] = stops[0] if takes_one_string and len(stops) == 1 else stops


def _plain_message(message: Any) -> dict[str, Any]:
    """Gives a message whose content is one string. Other parts would name URLs, which a model's library may fetch."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ApiError("Each of 'messages' must be an object with a 'role'.", "messages")
    message = without_nulls(message)
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ApiError("The 'content' of a message must be a string, or a list of parts of type 'text'.", "messages")
    return {**message, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
