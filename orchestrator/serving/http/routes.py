"""The ensemble's own routes: /predict and /tasks."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import UploadFile

from orchestrator.inference.options import PredictOptions
from orchestrator.schemas import PredictionRecord, TaskRecord
from orchestrator.serving.http.limits import MAX_INPUTS
from orchestrator.serving.service import ParsedRequest, Service

VERSION_HEADER = "Ensemble-Version"
NOT_FILES = ("application/x-www-form-urlencoded", "application/json")

_FILE = {"type": "string", "format": "binary"}
_FILES = {"type": "array", "items": _FILE, "maxItems": MAX_INPUTS}
BODY = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _FILE},
        "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _FILES}}},
    },
}


def router(service: Service) -> APIRouter:
    """Make the routes."""
    routes = APIRouter()

    @routes.post(
        "/predict",
        response_model=PredictionRecord | list[PredictionRecord],
        openapi_extra={"requestBody": BODY},
    )
    async def predict(
        request: Request, options: Annotated[PredictOptions, Query()]
    ) -> JSONResponse:
        """Route each input to an expert, and answer it. Several files give a list of records."""

        async def parse(request: Request) -> ParsedRequest:
            return ParsedRequest(await _uploads(request), options)

        records = await service.answer(request, parse, service.watcher.predictor)
        failed = all("error" in record for record in records)
        if failed and request.headers.get("content-type", "").startswith(NOT_FILES):
            records[0]["error"] += " (With curl, a file is sent by --data-binary @FILE.)"
        return JSONResponse(
            records if len(records) > 1 else records[0],
            400 if failed else 200,
            {VERSION_HEADER: str(records[0]["version"])},
        )

    @routes.get("/tasks", response_model=list[TaskRecord])
    def tasks() -> JSONResponse:
        """The tasks being served, in the order in which they were learned."""
        snapshot = service.watcher.predictor.snapshot
        described = list(map(snapshot.describe, snapshot.tasks))
        return JSONResponse(described, headers={VERSION_HEADER: str(snapshot.version.number)})

    return routes


async def _uploads(request: Request) -> list[tuple[str, bytes]]:
    """Return a multipart request's files. Any other body is one upload, whatever its type."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return [("body", body)] if (body := await request.body()) else []
    async with request.form(max_files=MAX_INPUTS, max_fields=MAX_INPUTS) as form:
        if option := next(filter(form.__contains__, PredictOptions.model_fields), None):
            raise HTTPException(400, f"Put {option} in the query, as /predict?{option}=VALUE.")
        files = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
        return [(file.filename or "upload", await file.read()) for file in files]
