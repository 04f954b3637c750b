"""The HTTP routes."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException as StarletteException

from orchestrator.prediction import Predictor
from orchestrator.serving.guards import check_key, size_limited
from workloads.base import Json, Workload
from workloads.errors import ExpertGateError

MAX_FILES = 64


def build_api(
    predictor: Predictor, answer: Callable[[Any], Awaitable[Json]], key: str | None
) -> FastAPI:
    """`answer` takes one prepared input, so that the caller can batch them across requests."""
    # FastAPI's documentation pages load their scripts from other sites.
    api = FastAPI(title="Expert Gate", openapi_url=None)

    async def authorised(request: Request) -> None:
        check_key(request, key)

    guarded = APIRouter(dependencies=[Depends(authorised)])

    async def record(name: str, content: bytes) -> Json:
        try:
            prepared = await asyncio.to_thread(_prepare, predictor.workload, content)
        except ExpertGateError as error:
            return {"input": name, "error": str(error)}
        return {"input": name, **await answer(prepared)}

    @guarded.post("/predict")
    async def predict(request: Request) -> JSONResponse:
        uploads = await _uploads(size_limited(request))
        records = await asyncio.gather(*(record(*upload) for upload in uploads))
        failed = all("error" in record for record in records)
        if failed and "urlencoded" in request.headers.get("content-type", ""):
            records[0]["error"] += " With curl, send a file as --data-binary @FILE."
        return JSONResponse(records if len(records) > 1 else records[0], 400 if failed else 200)

    @guarded.get("/tasks")
    async def tasks() -> list[Json]:
        return [task.describe() for task in predictor.snapshot.tasks.values()]

    @api.get("/healthz")
    async def healthz() -> Json:
        return {"status": "ok", "version": predictor.snapshot.version.number}

    @api.exception_handler(StarletteException)
    async def refuse(request: Request, error: StarletteException) -> JSONResponse:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    @api.exception_handler(ExpertGateError)
    async def fail(request: Request, error: ExpertGateError) -> JSONResponse:
        return JSONResponse({"error": str(error)}, 503)

    api.include_router(guarded)
    return api


async def _uploads(request: Request) -> list[tuple[str, bytes]]:
    """Whatever else the content type says, the body is the input: curl calls it a form."""
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        async with request.form(max_files=MAX_FILES) as form:
            files = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
            uploads = [(file.filename or "upload", await file.read()) for file in files]
    else:
        uploads = [("body", body)] if (body := await request.body()) else []
    if not uploads:
        raise HTTPException(
            400, "The request holds no input. Send one as the body, or as a multipart file."
        )
    return uploads


def _prepare(workload: Workload, content: bytes) -> Any:
    return workload.prepare(next(workload.inputs(content)).load())
