"""The ensemble's own routes: /predict, /tasks and /namespaces."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import JSONResponse
from pydantic import Field
from starlette.datastructures import UploadFile

from orchestrator.inference.options import PredictOptions
from orchestrator.schemas import PredictionRecord, TaskRecord
from orchestrator.serving.http.dependencies import Authenticated
from orchestrator.serving.http.limits import MAX_INPUTS
from orchestrator.serving.service import ParsedRequest, Service, Upload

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


class PredictQuery(PredictOptions):
    """The query of /predict."""

    namespace: str | None = Field(
        None, description="Whose tasks answer. Every route takes it. A namespace's key implies it."
    )


def router(service: Service) -> APIRouter:
    """Make the routes."""
    routes = APIRouter()

    @routes.post(
        "/predict",
        response_model=PredictionRecord | list[PredictionRecord],
        openapi_extra={"requestBody": BODY},
    )
    async def predict(
        call: Authenticated, options: Annotated[PredictQuery, Query()]
    ) -> JSONResponse:
        """Route each input to an expert, and answer it. Several files give a list of records."""

        async def parse(request: Request) -> ParsedRequest:
            return ParsedRequest(await read_uploads(request), options)

        records = await service.answer(call, parse)
        failed = all("error" in record for record in records)
        if failed and call.request.headers.get("content-type", "").startswith(NOT_FILES):
            records[0]["error"] += " (With curl, a file is sent by --data-binary @FILE.)"
        return JSONResponse(
            records if len(records) > 1 else records[0],
            400 if failed else 200,
            {VERSION_HEADER: str(records[0]["version"])},
        )

    @routes.get("/tasks", response_model=list[TaskRecord])
    def tasks(call: Authenticated) -> JSONResponse:
        """The tasks being served, in the order in which they were learned."""
        snapshot = call.predictor.snapshot
        described = list(map(snapshot.describe, snapshot.tasks))
        return JSONResponse(described, headers={VERSION_HEADER: str(snapshot.version.number)})

    @routes.get("/namespaces")
    def namespaces(call: Authenticated) -> list[str]:
        """The names of the namespaces that the caller can use, starting with the one in use."""
        own = call.caller.namespace
        return [own, *([] if call.caller.key_id else sorted(service.namespaces() - {own}))]

    return routes


async def read_uploads(request: Request) -> list[Upload]:
    """Return a multipart request's files. Any other body is one upload, whatever its type."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return [Upload("body", body)] if (body := await request.body()) else []
    async with request.form(max_files=MAX_INPUTS, max_fields=MAX_INPUTS) as form:
        if option := next(filter(form.__contains__, PredictQuery.model_fields), None):
            raise HTTPException(400, f"Put {option} in the query, as /predict?{option}=VALUE.")
        files = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
        return [Upload(file.filename or "upload", await file.read()) for file in files]
