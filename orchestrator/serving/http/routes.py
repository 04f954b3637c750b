"""The ensemble's own routes: /predict, /tasks, /workload and /namespaces."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import JSONResponse
from pydantic import ConfigDict

from orchestrator.schemas import PredictionRecord, TaskRecord
from orchestrator.serving.http.dependencies import Authenticated
from orchestrator.serving.http.uploads import BODY, FORM, JSON, PredictQuery, read_uploads
from orchestrator.serving.service import ParsedRequest, Service
from orchestrator.store.versions import TaskListing

VERSION_HEADER = "Ensemble-Version"


class TasksQuery(TaskListing):
    """The query of /tasks."""

    model_config = ConfigDict(extra="ignore")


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
        """Route each input to an expert, and answer it. Several inputs give a list of records."""
        takes_text, is_list = call.predictor.workload.takes_text, False

        async def parse(request: Request) -> ParsedRequest:
            nonlocal is_list
            uploads, is_list = await read_uploads(request, takes_text)
            return ParsedRequest(uploads, options)

        records = await service.answer(call, parse)
        failed = all("error" in record for record in records)
        is_no_file = call.request.headers.get("content-type", "").startswith((FORM, JSON))
        if failed and is_no_file and not takes_text:
            records[0]["error"] += " (With curl, a file is sent by --data-binary @FILE.)"
        return JSONResponse(
            records if is_list else records[0],
            400 if failed else 200,
            {VERSION_HEADER: str(records[0]["version"])},
        )

    @routes.get("/tasks", response_model=list[TaskRecord])
    def tasks(call: Authenticated, asked: Annotated[TasksQuery, Query()]) -> JSONResponse:
        """The tasks being served, in the order in which they were learned."""
        snapshot = call.predictor.snapshot
        headers = {VERSION_HEADER: str(snapshot.version.number)}
        return JSONResponse(snapshot.listing(asked), headers=headers)

    @routes.get("/workload")
    def workload(call: Authenticated) -> dict[str, bool]:
        """Whether inputs are `text`, and whether `?pictures=true` draws `heat_maps`."""
        own = call.predictor.workload
        return {"text": own.takes_text, "heat_maps": own.explains}

    @routes.get("/namespaces")
    def namespaces(call: Authenticated) -> list[str]:
        """The names of the namespaces that the caller can use, starting with the one in use."""
        own = call.caller.namespace
        return [own, *([] if call.caller.key_id else sorted(service.namespaces() - {own}))]

    return routes
