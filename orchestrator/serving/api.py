"""The HTTP application: its routes, who may use them, and the form of its errors."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from importlib import metadata, resources
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field, SecretStr
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orchestrator.serving import inference, predict
from orchestrator.serving.direct import Address, listening
from orchestrator.serving.guards import refusal
from orchestrator.serving.limits import RETRY
from orchestrator.serving.metrics import Tally
from orchestrator.serving.service import Service
from workloads.base import Json
from workloads.errors import ExpertGateError

PAGE = {
    "/": ("index.html", "text/html"),
    "/docs": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
PAGE_POLICY = "default-src 'self'; img-src blob: data:; base-uri 'none'; frame-ancestors 'none'"
NAMED_FAULTS = 5
REFUSALS = (
    "400 unreadable input, 401 wrong key, 403 wrong host name, 404 no such task, 413 too large, "
    "429 or 503 try again after Retry-After, 504 timed out."
)


class Error(BaseModel):
    error: str = Field(description="The cause, and what to do.")


class Health(BaseModel):
    status: Literal["ok", "degraded"] = Field(
        description="Degraded if a file of the served version is damaged. What needs it fails."
    )
    version: int = Field(description="The version being served.")
    stale: bool = Field(description="Whether the store has a later one that cannot be.")
    problem: str | None = Field(
        None, description="What is wrong. It takes the API key to see this."
    )


def build_api(
    service: Service,
    key: SecretStr | None,
    scrape: Callable[[], bytes],
    address: Address | None = None,
) -> FastAPI:
    """Given an address, the application listens there for as long as it runs."""

    @asynccontextmanager
    async def lifespan(api: FastAPI) -> AsyncIterator[None]:
        async with service.engine.running(), listening(api, address) if address else nullcontext():
            yield

    api = FastAPI(
        title="Expert Gate",
        version=metadata.version("expert-gate"),
        openapi_url=None,  # guarded below; FastAPI's own pages load scripts from other sites
        responses={"default": {"model": Error, "description": REFUSALS}},
        lifespan=lifespan,
    )

    bearer = HTTPBearer(auto_error=False, description="Needed if the server has an API key.")

    async def authorised(request: Request, _: Annotated[Any, Depends(bearer)]) -> None:
        if refused := refusal(request.headers, key):
            raise refused

    guarded = APIRouter(dependencies=[Depends(authorised)])
    guarded.include_router(predict.routes(service))

    @guarded.get("/metrics", response_class=Response)
    def metrics() -> Response:
        """Prometheus metrics, over all replicas."""
        return Response(scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @guarded.get("/openapi.json", include_in_schema=False)
    def openapi() -> Json:
        return api.openapi()

    guarded.include_router(inference.routes(service))
    api.include_router(guarded)

    @api.get("/healthz", response_model_exclude_none=True)
    async def healthz(request: Request) -> Health:
        """The version being served, and whether it or a later one is damaged."""
        live = service.live
        stale, damage = live.problem, list(live.damage.faults.values())[:NAMED_FAULTS]
        problem = " ".join(filter(None, [stale, *damage])) or None
        return Health(
            status="degraded" if damage else "ok",
            version=live.version,
            stale=bool(stale),
            problem=None if refusal(request.headers, key) else problem,
        )

    api.include_router(inference.health_routes(service))
    for path, (name, kind) in PAGE.items():
        api.get(path, include_in_schema=False)(_static(name, kind))
    for fault in (HTTPException, RequestValidationError, ClientDisconnect, ExpertGateError):
        api.exception_handler(fault)(_explain)
    api.add_middleware(_Counted, tally=service.tally)
    return api


def _static(name: str, kind: str) -> Callable[[], Response]:
    content = (resources.files(__package__) / "page" / name).read_bytes()
    return lambda: Response(content, 200, {"Content-Security-Policy": PAGE_POLICY}, kind)


async def _explain(request: Request, error: Exception) -> JSONResponse:
    match error:
        case HTTPException(status_code=405, headers={"Allow": allowed}):
            message = f"This route does not take {request.method}. Use {allowed}."
            return JSONResponse({"error": message}, 405, error.headers)
        case HTTPException():
            return JSONResponse({"error": error.detail}, error.status_code, error.headers)
        case RequestValidationError():
            faults = "; ".join(f"{f['loc'][-1]}: {f['msg'].lower()}" for f in error.errors())
            return JSONResponse({"error": f"Wrong query ({faults}). See /docs."}, 400)
        case ClientDisconnect():
            return JSONResponse({"error": "The upload was cut short."}, 400)
    return JSONResponse({"error": str(error)}, 503, RETRY)


class _Counted:
    """Counts and times requests by their route's pattern, so that a caller cannot coin labels."""

    def __init__(self, app: ASGIApp, tally: Tally) -> None:
        self._app, self._tally = app, tally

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
                self._tally.note("requests", route=route, status=str(status))
                self._tally.note("request_seconds", time.perf_counter() - start, route=route)
