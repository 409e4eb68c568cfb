"""Errors in the shape that OpenAI's clients read."""

import logging

import msgspec
from aiohttp import web

from omni_head.http.auth import Forbidden, Unauthorized
from omni_head.tenants.ledger import RateLimited
from omni_pipeline import errors
from omni_runtime.logs import log_failure

log = logging.getLogger(__name__)


class PreviousResponseNotFound(errors.InvalidRequest):
    code = "previous_response_not_found"


_STATUS = {
    PreviousResponseNotFound: 400,
    errors.InvalidRequest: 400,
    errors.ModerationBlocked: 400,
    Unauthorized: 401,
    Forbidden: 403,
    errors.NotFound: 404,
    errors.Overloaded: 429,
    RateLimited: 429,
    errors.Unavailable: 503,
    errors.Aborted: 503,
    errors.TimedOut: 504,
}


def describe(error: Exception, request_id: str) -> tuple[int, bytes]:
    """The status and the JSON body."""
    if isinstance(error, errors.OmniError):
        status, message, code, param = _STATUS.get(type(error), 500), str(error), error.code, error.param
        if status == 404 and param == "model":
            code = "model_not_found"
    elif isinstance(error, web.HTTPException):
        status, message, param = error.status, error.text or error.reason, None
        code = error.reason.lower().replace(" ", "_")
    elif isinstance(error, web.RequestPayloadError | ConnectionError):
        status, message, code, param = 400, f"the body cannot be read: {error}", "invalid_request", None
    else:
        log_failure(log, request_id, error)
        status, message, code, param = 500, "internal error; see the head's log", "internal_error", None
    kind = (
        "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    )
    message = message.encode(errors="replace").decode()
    return status, msgspec.json.encode(
        {"error": {"message": message, "type": kind, "param": param, "code": code}}
    )


def error_response(error: Exception, request_id: str) -> web.Response:
    status, body = describe(error, request_id)
    response = web.Response(status=status, body=body, content_type="application/json")
    if isinstance(error, RateLimited):
        response.headers["Retry-After"] = str(error.retry_after_s)
    elif isinstance(error, errors.Overloaded) and not error.can_retry:
        response.headers["x-should-retry"] = "false"
    elif status in (429, 503):
        response.headers["Retry-After"] = "1"
    elif status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif isinstance(error, errors.StageFailed | errors.TimedOut):
        # The head has already made every useful retry. By default, OpenAI's clients would retry twice more.
        response.headers["x-should-retry"] = "false"
    elif isinstance(error, web.HTTPMethodNotAllowed):
        response.headers["Allow"] = error.headers["Allow"]
    return response
