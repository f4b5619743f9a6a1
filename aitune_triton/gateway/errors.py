"""The failures that a client is told of, in OpenAI's shape."""

from http import HTTPStatus
from typing import Any

_MAX_SHOWN_CHARACTERS = 80
_TYPES = {HTTPStatus.UNAUTHORIZED: "authentication_error", HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error"}


class ApiError(Exception):
    """Ends a request with an HTTP status. `param` names the field that is at fault."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: HTTPStatus = HTTPStatus.BAD_REQUEST,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    def body(self) -> dict[str, Any]:
        usual_type = "server_error" if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
        error_type = _TYPES.get(self.status, usual_type)
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}


class BadAnswerError(ApiError):
    """The model answered with something that its route cannot pass on."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=HTTPStatus.INTERNAL_SERVER_ERROR)


def shown(text: str) -> str:
    """Quotes a client's text for a message, cut short if it is long."""
    return repr(text if len(text) <= _MAX_SHOWN_CHARACTERS else f"{text[:_MAX_SHOWN_CHARACTERS]}...")
