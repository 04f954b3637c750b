"""The REST routes of the Open Inference Protocol, version 2, for the one model `ensemble`."""

import asyncio
import importlib.metadata
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from orchestrator.inference.options import PredictOptions
from orchestrator.inference.predictor import Predictor
from orchestrator.schemas import PredictionRecord
from orchestrator.serving.http.dependencies import Authenticated
from orchestrator.serving.http.v2_tensors import (
    INPUT,
    JSON_LENGTH,
    USAGE,
    Tensor,
    parse_request,
    respond,
)
from orchestrator.serving.service import ParsedRequest, Service, Upload
from workloads.base import Json

MODEL = "ensemble"
MODEL_PATHS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
EXAMPLE = {"inputs": [{"name": INPUT, "datatype": "BYTES", "shape": [1], "data": ["BASE64"]}]}
BODY = {
    "required": True,
    "content": {"application/json": {"schema": {"type": "object"}, "example": EXAMPLE}},
}


def health_router(service: Service) -> APIRouter:
    """Make the health routes, which need no API key."""
    routes = APIRouter()

    @routes.get("/v2/health/live")
    async def live() -> Json:
        """Whether the server is up."""
        return {"live": True}

    @routes.get("/v2/health/ready")
    async def ready() -> Json:
        """Whether it can answer. A replica gets no request until it can."""
        return {"ready": True}

    async def model_ready(request: Request, model: str, version: str | None = None) -> Json:
        """Whether this model, at this version, is being served."""
        _check_model(model)
        if version is not None:
            access = service.access
            if access.is_refused(request) and not access.keys.is_required:
                _check_version(service.watcher.predictor(access.namespace), version)
            else:  # on a store with keys, a namespace's version is for its own callers to know
                _check_version(service.authenticate(request).predictor, version)
        return {"name": MODEL, "ready": True}

    for path in MODEL_PATHS:
        routes.get(f"{path}/ready")(model_ready)
    return routes


def router(service: Service) -> APIRouter:
    """Make the metadata and inference routes."""
    routes = APIRouter()
    release = importlib.metadata.version("expert-gate")

    @routes.get("/v2")
    async def server_metadata() -> Json:
        """The server's name and release."""
        return {"name": "expert-gate", "version": release, "extensions": ["binary_tensor_data"]}

    async def model_metadata(call: Authenticated, model: str, version: str | None = None) -> Json:
        """The model's version, which is the namespace's, and its tensors."""
        _check_model(model)
        _check_version(predictor := call.predictor, version)
        return {
            "name": MODEL,
            "versions": [str(predictor.snapshot.version.number)],
            "platform": "expert-gate",
            "inputs": [{"name": INPUT, "datatype": "BYTES", "shape": [-1]}],
            "outputs": [
                {"name": name, "datatype": tensor.datatype, "shape": [-1]}
                for name, tensor in _outputs(predictor, []).items()
            ],
        }

    async def infer(call: Authenticated, model: str, version: str | None = None) -> Response:
        """Answer for encoded files. The request's parameters may hold those of /predict."""
        _check_model(model)
        _check_version(predictor := call.predictor, version)
        parser = _Parser(predictor)
        records = await service.answer(call, parser.parse)
        if all("error" in record for record in records):
            raise HTTPException(400, records[0]["error"])
        head = {"model_name": MODEL, "model_version": str(predictor.snapshot.version.number)}
        text, *blobs = respond(parser.request, head, _outputs(predictor, records))
        if not blobs:
            return Response(text, media_type="application/json")
        lengths = {JSON_LENGTH: str(len(text))}
        return Response(b"".join([text, *blobs]), 200, lengths, "application/octet-stream")

    for path in MODEL_PATHS:
        routes.get(path)(model_metadata)
        routes.post(f"{path}/infer", openapi_extra={"requestBody": BODY})(infer)
    return routes


class _Parser:
    """Parses one inference request, and remembers which outputs it asked for."""

    def __init__(self, predictor: Predictor) -> None:
        self._outputs = list(_outputs(predictor, []))
        self._parse = partial(parse_request, takes_text=predictor.workload.takes_text)

    async def parse(self, request: Request) -> ParsedRequest:
        body, length = await request.body(), request.headers.get(JSON_LENGTH)
        try:
            self.request, files = await asyncio.to_thread(self._parse, body, length)
        except ValueError as error:
            raise HTTPException(400, f"The request cannot be read ({error}). {USAGE}") from None
        for output in self.request.outputs:
            if output.name not in self._outputs:
                raise HTTPException(
                    400, f"There is no output {output.name!r}. Ask for any of {self._outputs}."
                )
        given = self.request.parameters
        if given.get("task") == []:
            raise HTTPException(400, 'The list of tasks is empty. Name some, or leave "task" out.')
        if "namespace" in given:
            raise HTTPException(400, "Put the namespace in the query, as ?namespace=NAME.")
        names = given.keys() & PredictOptions.model_fields
        options = PredictOptions.parse({name: given[name] for name in names})
        return ParsedRequest([Upload(f"#{n}", file) for n, file in enumerate(files)], options)


def _check_model(model: str) -> None:
    if model != MODEL:
        raise HTTPException(404, f"There is no model named {model!r}. The one model is {MODEL!r}.")


def _check_version(predictor: Predictor, version: str | None) -> None:
    if version not in (None, str(predictor.snapshot.version.number)):
        raise HTTPException(404, f"Version {version} is not being served. Leave the version out.")


def _outputs(predictor: Predictor, records: Sequence[PredictionRecord]) -> dict[str, Tensor]:
    """Turn records into output tensors. A key that a record lacks gives false, empty or zero."""

    def texts(key: str) -> Tensor:
        return Tensor("BYTES", [_text(record.get(key)) for record in records])

    def numbers(key: str) -> Tensor:
        return Tensor("FP32", [record.get(key) or 0.0 for record in records])

    return {
        "known": Tensor("BOOL", [record.get("known", False) for record in records]),
        "task": texts("task"),
        predictor.workload.answer_key: texts(predictor.workload.answer_key),
        "confidence": numbers("confidence"),
        "label_confidence": numbers("label_confidence"),
        "novelty": numbers("novelty"),
        "error": texts("error"),
        "record": Tensor("BYTES", list(map(_text, records))),
    }


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)
