"""Builds the FastAPI application: routes, authentication, error responses and request metrics."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from importlib import metadata, resources

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orchestrator.progress import Recorder
from orchestrator.serving.http import health, inbox, routes, v2
from orchestrator.serving.http.dependencies import Authenticated, authenticate
from orchestrator.serving.http.limits import RETRY
from orchestrator.serving.http.listener import Address, listening
from orchestrator.serving.service import Service
from workloads.base import Json
from workloads.errors import ExpertGateError

SCRIPTS = ("page", "common", "try", "review", "reference")
PAGE = {
    "/": ("index.html", "text/html"),
    "/review": ("index.html", "text/html"),
    "/docs": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in SCRIPTS},
}
PAGE_POLICY = "default-src 'self'; img-src blob: data:; base-uri 'none'; frame-ancestors 'none'"
STATUS_OF_CODE = {"invalid_option": 400, "task_not_found": 404}
"""Any other ExpertGateError that reaches the edge is the server's fault, and gives a 503."""
CODE_OF_STATUS = {
    401: "unauthorised",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    413: "too_large",
    429: "overloaded",
    500: "internal_error",
    504: "timeout",
}
REFUSALS = (
    "400 unreadable input, 401 wrong key, 403 wrong host name, web site or namespace, "
    "404 no such task, 413 too large, 429 or 503 try again after Retry-After, 504 timed out."
)


class Error(BaseModel):
    """Why a request was refused."""

    error: str = Field(description="The cause, and what to do.")
    code: str = Field(description="A stable name for the kind of error.")


def build_api(
    service: Service,
    scrape: Callable[[str | None], bytes],
    address: Address | None = None,
) -> FastAPI:
    """Build a replica's application. `scrape` renders one namespace's metrics, or with None all.

    Given an address, the application also listens there itself.
    """

    @asynccontextmanager
    async def lifespan(api: FastAPI) -> AsyncIterator[None]:
        async with service.batcher.running(), listening(api, address) if address else nullcontext():
            yield

    api = FastAPI(
        title="Expert Gate",
        version=metadata.version("expert-gate"),
        openapi_url=None,  # guarded below; FastAPI's own pages load scripts from other sites
        responses={"default": {"model": Error, "description": REFUSALS}},
        lifespan=lifespan,
    )

    api.state.service = service

    guarded = APIRouter(dependencies=[Depends(authenticate)])
    guarded.include_router(routes.router(service))
    guarded.include_router(inbox.router(service))

    @guarded.get("/metrics", response_class=Response)
    def metrics(call: Authenticated) -> Response:
        """Prometheus metrics, over all replicas. A namespace's key gets only its own."""
        text = scrape(call.caller.namespace if call.caller.key_id else None)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @guarded.get("/openapi.json", include_in_schema=False)
    def openapi() -> Json:
        return api.openapi()

    guarded.include_router(v2.router(service))
    api.include_router(guarded)

    api.include_router(health.router(service))
    api.include_router(v2.health_router(service))
    for path, (name, kind) in PAGE.items():
        api.get(path, include_in_schema=False)(_static(name, kind))
    expected = (HTTPException, RequestValidationError, ClientDisconnect, ExpertGateError)
    for fault in (*expected, Exception):
        api.exception_handler(fault)(_error_response)
    api.add_middleware(_RequestMetrics, recorder=service.recorder)
    return api


def _static(name: str, kind: str) -> Callable[[], Response]:
    content = (resources.files("orchestrator.serving") / "page" / name).read_bytes()
    return lambda: Response(content, 200, {"Content-Security-Policy": PAGE_POLICY}, kind)


async def _error_response(request: Request, error: Exception) -> JSONResponse:
    """Convert any error to a JSON response, with its message and its code."""
    code: str | None = None
    headers = getattr(error, "headers", None)
    match error:
        case ExpertGateError():
            message, status, code = str(error), STATUS_OF_CODE.get(error.code, 503), error.code
            headers = RETRY if status == 503 else None
        case HTTPException(status_code=405, headers={"Allow": allowed}):
            message, status = f"This route does not take {request.method}. Use {allowed}.", 405
        case HTTPException():
            message, status = error.detail, error.status_code
        case RequestValidationError():
            faults = "; ".join(f"{f['loc'][-1]}: {f['msg'].lower()}" for f in error.errors())
            message, status, code = f"Wrong query ({faults}). See /docs.", 400, "invalid_option"
        case ClientDisconnect():
            message, status = "The upload was cut short.", 400
        case _:
            message, status = "The server failed unexpectedly. Its log has the cause.", 500
    body = {"error": message, "code": code or CODE_OF_STATUS.get(status, "invalid_input")}
    return JSONResponse(body, status, headers)


class _RequestMetrics:
    """Middleware that counts and times requests by route pattern, so that labels stay bounded."""

    def __init__(self, app: ASGIApp, recorder: Recorder) -> None:
        self._app, self._recorder = app, recorder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 500

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watched)
        except asyncio.CancelledError:  # as Serve does when the caller hangs up
            status = 499
            raise
        finally:
            route = getattr(scope.get("route"), "path", "other")
            if scope["type"] == "http" and not route.endswith(("/healthz", "/live", "/ready")):
                self._recorder.record("requests", route=route, status=str(status))
                self._recorder.record("request_seconds", time.perf_counter() - start, route=route)
