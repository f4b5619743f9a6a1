"""`/v1/rerank` and `/v2/rerank`, as Cohere's clients call them."""

import math
import uuid
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from ..bodies import json_response, read_object
from ..errors import ApiError, BadAnswerError
from ..json_values import to_array, to_json
from .calls import ApiCall, take, take_model, without_nulls

_DEFAULTS = {"max_chunks_per_doc": 10, "max_tokens_per_doc": 4096, "priority": 0, "rank_fields": ["text"]}


async def rerank(request: Request) -> Response:
    """Scores the documents against the query, and answers with the `top_n` best, the highest score first."""
    fields = without_nulls(await read_object(request))
    model = await take_model(request.state.triton, fields, "rerank")
    query = take(fields, "query", str)
    documents = take(fields, "documents", list)
    if not documents:
        raise ApiError("'documents' is empty.", "documents")
    top_n = take(fields, "top_n", int, len(documents))
    if top_n < 1:
        raise ApiError("'top_n' must be at least 1.", "top_n")
    returns_documents = take(fields, "return_documents", bool, False)
    call = ApiCall(request.state.triton, model, fields, _DEFAULTS)
    scores = await _score(call, query, list(map(_text_of, documents)))
    results = []
    for index in sorted(range(len(scores)), key=lambda index: -scores[index])[:top_n]:
        result: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
        if returns_documents:
            result["document"] = documents[index] if isinstance(documents[index], dict) else {"text": documents[index]}
        results.append(result)
    return json_response({"id": str(uuid.uuid4()), "model": model.name, "results": results})


async def _score(call: ApiCall, query: str, texts: list[str]) -> list[float]:
    """Sends all the documents in one request, as a model may score each against the others."""
    answer = await call.answer(to_array(query, call.roles.inputs[0]), to_array(texts, call.roles.inputs[1]))
    values = to_json(answer[call.roles.output.name].reshape(-1), call.roles.output)
    scores: list[float] = values.tolist() if isinstance(values, np.ndarray) else values
    if len(scores) != len(texts) or not all(type(score) in (int, float) and math.isfinite(score) for score in scores):
        raise BadAnswerError("The model did not return one finite score for each document.")
    return scores


def _text_of(document: Any) -> str:
    text = document.get("text") if isinstance(document, dict) else document
    if not isinstance(text, str):
        raise ApiError("Each of 'documents' must be a string, or an object with a 'text'.", "documents")
    return text
