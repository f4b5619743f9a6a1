"""Describes the routes of the models that are served now, as an OpenAPI document."""

from collections.abc import Iterable, Sequence
from typing import Any

from .apis import roles_of
from .models import Form, Model, Tensor
from .routes.plain import SEQUENCE_FLAGS

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_TEXTS: Schema = {"type": "array", "items": _TEXT}
_FLAG: Schema = {"type": "boolean", "default": False}
_UPLOAD: Schema = {"type": "string", "format": "binary"}
_MESSAGE: Schema = {"type": "object", "properties": {"role": _TEXT | {"example": "user"}, "content": _TEXT}}
_JSON, _FORM, _EVENTS = "application/json", "multipart/form-data", "text/event-stream"

# For each api: its paths, the fields that are required, and the others that the route itself handles.
_API_ROUTES: dict[str, tuple[tuple[str, ...], Schema, Schema]] = {
    "chat": (("/v1/chat/completions",), {"messages": {"type": "array", "items": _MESSAGE}}, {"stream": _FLAG}),
    "completions": (("/v1/completions",), {"prompt": {"oneOf": [_TEXT, _TEXTS]}}, {"stream": _FLAG}),
    "embeddings": (
        ("/v1/embeddings",),
        {"input": {"oneOf": [_TEXT, _TEXTS]}},
        {"encoding_format": _TEXT | {"enum": ["float", "base64"]}},
    ),
    "rerank": (
        ("/v1/rerank", "/v2/rerank"),
        {"query": _TEXT, "documents": _TEXTS},
        {"top_n": {"type": "integer", "minimum": 1}, "return_documents": _FLAG},
    ),
    "transcriptions": (
        ("/v1/audio/transcriptions",),
        {"file": _UPLOAD},
        {"response_format": _TEXT | {"enum": ["json", "text"]}, "stream": _FLAG},
    ),
}


def openapi_document(models: Sequence[Model], has_key: bool) -> Schema:
    paths: Schema = {"/v1/models": {"get": {"summary": "List the models", "responses": _responses({})}}}
    for api, (api_paths, _, _) in _API_ROUTES.items():
        if fitting := [model for model in models if model.api == api]:
            paths |= {path: {"post": _api_operation(api, fitting)} for path in api_paths}
    paths |= {f"/v1/models/{model.name}/predict": {"post": _plain_operation(model)} for model in models}
    document: Schema = {"openapi": "3.0.3", "info": {"title": "aitune-triton gateway", "version": "1"}, "paths": paths}
    if has_key:
        document["components"] = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
        document["security"] = [{"key": []}]
    return document


def _api_operation(api: str, models: Sequence[Model]) -> Schema:
    _, required, others = _API_ROUTES[api]
    schemas = []
    for model in models:
        options = _object_schema(tensor for tensor in model.inputs.values() if tensor not in roles_of(model).inputs)
        properties = {"model": _TEXT | {"enum": [model.name]}} | required | options["properties"] | others
        schemas.append({"type": "object", "properties": properties, "required": ["model", *required]})
    schema = schemas[0] if len(schemas) == 1 else {"oneOf": schemas}
    content = {_FORM if api == "transcriptions" else _JSON: {"schema": schema}}
    summary = "As Cohere's API" if api == "rerank" else "As OpenAI's API"
    return {"summary": summary, "requestBody": {"required": True, "content": content}, "responses": _responses({})}


def _plain_operation(model: Model) -> Schema:
    request = _object_schema(model.inputs.values())
    content = {_JSON: {"schema": request}}
    if files := [tensor for tensor in model.inputs.values() if tensor.form == Form.FILE]:
        uploads = {file.name: {"type": "array", "items": _UPLOAD} if file.shape else _UPLOAD for file in files}
        content[_FORM] = {"schema": request | {"properties": request["properties"] | uploads}}
    query = [_query("version", _TEXT), _query("seed", {"type": "integer"})]
    if model.has_sequences:
        query += [_query("sequence_id", _TEXT) | {"required": True}, *(_query(flag, _FLAG) for flag in SEQUENCE_FLAGS)]
    answer = _object_schema(model.outputs.values(), states_required=False)
    return {
        "summary": f"Call {model.name} with plain JSON",
        "parameters": query,
        "requestBody": {"required": True, "content": content},
        "responses": _responses(answer, _EVENTS if model.streams else _JSON),
    }


def _query(name: str, schema: Schema) -> Schema:
    return {"name": name, "in": "query", "schema": schema}


def _responses(answer: Schema, media_type: str = _JSON) -> Schema:
    return {
        "200": {"description": "The answer", "content": {media_type: {"schema": answer}}},
        "default": {"description": "An error: an object `error` with `message`, `type`, `param` and `code`"},
    }


def _object_schema(tensors: Iterable[Tensor], depth: int = 0, states_required: bool = True) -> Schema:
    """Nests the tensors by their paths, from that depth on."""
    groups: dict[str | int, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.path[depth], []).append(tensor)
    members = {}
    for key, group in groups.items():
        inner = [tensor for tensor in group if len(tensor.path) > depth + 1]
        members[key] = _object_schema(inner, depth + 1, states_required) if inner else _tensor_schema(group[0])
    if members and all(isinstance(key, int) for key in members):
        return {"type": "array", "items": {"anyOf": list(members.values())}, "maxItems": max(map(int, members)) + 1}
    schema: Schema = {"type": "object", "properties": {str(key): member for key, member in members.items()}}
    required = [str(key) for key, group in groups.items() if not all(tensor.optional for tensor in group)]
    return schema | {"required": required} if required and states_required else schema


def _tensor_schema(tensor: Tensor) -> Schema:
    number = "number" if tensor.is_float else "integer" if tensor.is_integer else "boolean"
    elements: dict[Form, Schema] = {Form.TEXT: _TEXT, Form.FILE: _TEXT | {"format": "byte"}, Form.JSON: {}}
    schema = elements.get(tensor.form, {"type": number})
    for size in reversed(tensor.shape):
        schema = {"type": "array", "items": schema} | ({} if size < 0 else {"minItems": size, "maxItems": size})
    return schema
