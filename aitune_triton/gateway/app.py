"""The ASGI application: every route, and how failures are answered."""

import contextlib
from collections.abc import AsyncIterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from swagger_ui_bundle import swagger_ui_path

from .admission import AdmissionMiddleware
from .bodies import error_response, json_response
from .errors import ApiError
from .models import Model
from .openapi import openapi_document
from .routes.embeddings import embeddings
from .routes.generation import chat, completions
from .routes.plain import predict
from .routes.rerank import rerank
from .routes.transcriptions import transcriptions
from .triton import TritonClient


def make_app(url: str, api_key: str | None, max_body_bytes: int) -> Starlette:
    """Makes the gateway's application. `url` is the gRPC address of a Triton, which need not be running yet."""

    @contextlib.asynccontextmanager
    async def connected(_: Starlette) -> AsyncIterator[dict[str, Any]]:
        triton = TritonClient(url)
        try:
            yield {"triton": triton, "has_key": api_key is not None}
        finally:
            await triton.close()

    routes = [
        Route("/v1/embeddings", embeddings, methods=["POST"]),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", completions, methods=["POST"]),
        Route("/v1/rerank", rerank, methods=["POST"]),
        Route("/v2/rerank", rerank, methods=["POST"]),
        Route("/v1/audio/transcriptions", transcriptions, methods=["POST"]),
        Route("/v1/models/{name}/predict", predict, methods=["POST"]),
        Route("/v1/models/{name}", _one_model),
        Route("/v1/models", _all_models),
        Route("/health/ready", _ready),
        Route("/health/live", _live),
        Route("/openapi.json", _openapi),
        Route("/docs", _docs_page),
        Mount("/docs", StaticFiles(directory=swagger_ui_path)),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(AdmissionMiddleware, api_key, max_body_bytes, _is_public)],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _answer_failure),
        lifespan=connected,
    )


def _is_public(path: str) -> bool:
    """Tells whether a path needs no API key. Probes have none, and the docs page asks for it itself."""
    return path == "/docs" or path.startswith(("/docs/", "/health/"))


async def _answer_failure(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error_response(error)
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path[:200]}: {error.detail.rstrip('.')}. /docs lists the routes."
        return error_response(ApiError(message, status=HTTPStatus(error.status_code)))
    message = "This is a fault in aitune-triton's gateway. Its log shows where."
    return error_response(ApiError(message, status=HTTPStatus.INTERNAL_SERVER_ERROR))


async def _all_models(request: Request) -> Response:
    return json_response({"object": "list", "data": list(map(_listed, await request.state.triton.entries()))})


async def _one_model(request: Request) -> Response:
    return json_response(_listed(await request.state.triton.model(request.path_params["name"])))


def _listed(model: Model) -> dict[str, Any]:
    return {"id": model.name, "object": "model", "created": 0, "owned_by": "triton", "api": model.api}


async def _ready(request: Request) -> Response:
    if not await request.state.triton.is_ready():
        raise ApiError("Triton is not ready.", status=HTTPStatus.SERVICE_UNAVAILABLE)
    return json_response({"ready": True})


async def _live(_: Request) -> Response:
    return json_response({"live": True})


async def _openapi(request: Request) -> Response:
    return json_response(openapi_document(await request.state.triton.entries(), request.state.has_key))


async def _docs_page(_: Request) -> Response:
    return FileResponse(Path(__file__).with_name("docs.html"))
