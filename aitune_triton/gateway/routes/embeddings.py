"""`/v1/embeddings`."""

import base64
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from ..bodies import json_response, read_object
from ..errors import ApiError, BadAnswerError
from ..json_values import Array, to_array
from .calls import ApiCall, take, take_choice, take_model, take_texts, without_nulls

MAX_TEXTS = 2048
"""As at OpenAI."""

_ADVICE_ON_TOKENS = "In LangChain, use OpenAIEmbeddings(check_embedding_ctx_length=False)."


async def embeddings(request: Request) -> Response:
    fields = without_nulls(await read_object(request))
    model = await take_model(request.state.triton, fields, "embeddings")
    texts = take_texts(fields, "input", MAX_TEXTS, _ADVICE_ON_TOKENS)
    encoding = take_choice(fields, "encoding_format", ("float", "base64"))
    width = take(fields, "dimensions", int) if "dimensions" in fields and "dimensions" not in model.inputs else None
    vectors, tokens = await _embed(ApiCall(request.state.triton, model, fields, {}), texts)
    if width not in (None, len(vectors[0])):
        raise ApiError(f"The model {model.name!r} gives {len(vectors[0])} dimensions, and no other.", "dimensions")
    data = [
        {"object": "embedding", "index": index, "embedding": _encoded(vector, encoding)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "model": model.name, "data": data, "usage": usage})


async def _embed(call: ApiCall, texts: list[str]) -> tuple[list[Array], int]:
    """Sends the texts in as many requests as the model needs. Returns their vectors, and the tokens counted."""
    (tensor,) = call.roles.inputs
    step = (call.model.max_rows or len(texts)) if tensor.shape == (-1,) else 1
    vectors: list[Array] = []
    tokens = 0
    for start in range(0, len(texts), step):
        batch = texts[start : start + step]
        answer = await call.answer(to_array(batch if tensor.shape else batch[0], tensor))
        rows = np.atleast_2d(answer[call.roles.output.name]).astype("<f4", copy=False)
        if rows.shape[:-1] != (len(batch),) or not np.isfinite(rows).all():
            raise BadAnswerError("The model did not return one vector of finite numbers for each text.")
        vectors.extend(rows)
        if "prompt_tokens" in answer:
            tokens += int(answer["prompt_tokens"].sum())
    return vectors, tokens


def _encoded(vector: Array, encoding: str) -> Any:
    return base64.b64encode(vector.tobytes()).decode() if encoding == "base64" else vector
