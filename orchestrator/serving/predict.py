"""The ensemble's own routes: /predict and /tasks."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.datastructures import UploadFile

from orchestrator.serving.limits import MAX_INPUTS
from orchestrator.serving.service import Options, Order, Service
from workloads.base import Json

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


class Record(BaseModel):
    """What became of one input."""

    model_config = ConfigDict(extra="allow")

    input: str = Field(description="The file's name, or 'body'.")
    version: int = Field(description="The version of the store that answered.")
    known: bool = Field(False, description="Whether a gate recognises the input.")
    task: str | None = Field(None, description="Null if the input is unknown.")
    label: str | None = Field(None, description="A classifier's answer; null if unknown.")
    confidence: float | None = Field(None, description="The chance that task and label are right.")
    label_confidence: float | None = Field(None, description="In the label, given the task.")
    gate: dict[str, float] = Field({}, description="The probabilities of the best five gates.")
    nearest: Json | None = Field(None, description="The answer that an unknown input would get.")
    error: str | None = Field(None, description="Why the input could not be answered.")


class Task(BaseModel):
    """One task. The workload adds its own fields, such as a classifier's classes."""

    model_config = ConfigDict(extra="allow")

    name: str
    related: str | None = Field(description="The most related of the older tasks.")
    relatedness: float | None = Field(description="To that task.")
    takes_from: dict[str, float] = Field(description="The shares of older tasks that it may take.")
    parent: str | None = Field(description="The task whose expert's weights were inherited.")
    transfer: str = Field(description="How the expert was trained from its start.")
    reason: str = Field(description="Why that start and that method were chosen.")
    notes: list[str] = Field(description="What was amiss in its data.")
    losses: dict[str, float] = Field(description="Each term's mean over the last epoch.")


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post(
        "/predict", response_model=Record | list[Record], openapi_extra={"requestBody": BODY}
    )
    async def predict(request: Request, options: Annotated[Options, Query()]) -> JSONResponse:
        """Route each input to an expert, and answer it. Several files give a list of records."""

        async def read(request: Request) -> Order:
            return Order(await _uploads(request), options)

        records = await service.answer(request, read)
        failed = all("error" in record for record in records)
        if failed and request.headers.get("content-type", "").startswith(NOT_FILES):
            records[0]["error"] += " (With curl, a file is sent by --data-binary @FILE.)"
        return JSONResponse(
            records if len(records) > 1 else records[0],
            400 if failed else 200,
            {VERSION_HEADER: str(records[0]["version"])},
        )

    @router.get("/tasks", response_model=list[Task])
    def tasks() -> JSONResponse:
        """The tasks being served, in the order in which they were learned."""
        snapshot = service.live.predictor.snapshot
        described = [task.describe() for task in snapshot.tasks.values()]
        return JSONResponse(described, headers={VERSION_HEADER: str(snapshot.version.number)})

    return router


async def _uploads(request: Request) -> list[tuple[str, bytes]]:
    """Whatever else the content type says, the body is the input: curl calls it a form."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return [("body", body)] if (body := await request.body()) else []
    async with request.form(max_files=MAX_INPUTS, max_fields=MAX_INPUTS) as form:
        if option := next(filter(form.__contains__, Options.model_fields), None):
            raise HTTPException(400, f"Put {option} in the query, as /predict?{option}=VALUE.")
        files = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
        return [(file.filename or "upload", await file.read()) for file in files]
