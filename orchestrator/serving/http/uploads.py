"""Reads the inputs in a request's body: a file, multipart files, or texts in JSON or a form."""

import asyncio
import mimetypes
from collections.abc import Container
from typing import Annotated, NamedTuple
from urllib.parse import parse_qs

from fastapi import HTTPException, Request
from pydantic import Field, ValidationError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartParser

from orchestrator.inference.options import PredictOptions
from orchestrator.serving.http.limits import (
    MAX_BODY_BYTES,
    MAX_INPUTS,
    check_inputs,
    check_text_body,
)
from orchestrator.serving.service import Upload
from workloads.reading.objects import opens_an_object
from workloads.settings import Settings

FORM, JSON = "application/x-www-form-urlencoded", "application/json"

# By default, a part of over 1 MiB is written to disk, only to be read back at once.
MultiPartParser.spool_max_size = MAX_BODY_BYTES


class PredictQuery(PredictOptions):
    """The query of /predict."""

    namespace: str | None = Field(
        None, description="Whose tasks answer. Every route takes it. A namespace's key implies it."
    )


class Texts(Settings):
    """A JSON body, for a store of text tasks."""

    text: str | Annotated[list[str], Field(fail_fast=True)] = Field(
        description="One text, or a list of them."
    )


_FILE = {"type": "string", "format": "binary"}
_FILES = {"type": "array", "items": _FILE, "maxItems": MAX_INPUTS}
BODY = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _FILE},
        "text/plain": {"schema": {"type": "string"}},
        JSON: {"schema": Texts.model_json_schema()},
        "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _FILES}}},
    },
}


class Uploads(NamedTuple):
    """A request's inputs."""

    each: list[Upload]
    is_list: bool
    """Whether the reply is a list of records."""


async def read_uploads(request: Request, takes_text: bool) -> Uploads:
    """Return the files or the texts in a request. Any other body is one upload."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type == "multipart/form-data":
        return await _read_parts(request, takes_text)
    if takes_text:
        _check_no_table(media_type)
    body = await request.body()
    # Clients such as curl call any body a form, unless they are told its type.
    is_unstated = media_type in ("", FORM)
    if takes_text and (media_type == JSON or (is_unstated and opens_an_object(body))):
        check_text_body(body)
        return await asyncio.to_thread(_parse_json, body)
    if takes_text and media_type == FORM and body.startswith(b"text="):
        check_text_body(body)
        check_inputs(body.count(b"&") + 1)
        fields = parse_qs(body.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
        _check_no_option(fields)
        return _numbered([text.encode("latin-1") for text in fields["text"]])
    return Uploads([Upload("body", body)] if body else [], False)


async def _read_parts(request: Request, takes_text: bool) -> Uploads:
    async with request.form(max_files=MAX_INPUTS, max_fields=MAX_INPUTS) as form:
        _check_no_option(form)
        uploads = []
        for name, part in form.multi_items():
            if isinstance(part, UploadFile):
                if takes_text:
                    _check_no_table(mimetypes.guess_type(part.filename or "")[0])
                uploads.append(Upload(part.filename or "upload", await part.read()))
            elif takes_text and name == "text":
                uploads.append(Upload(f"#{len(uploads)}", part.encode()))
    return Uploads(uploads, len(uploads) > 1)


def _parse_json(body: bytes) -> Uploads:
    try:
        given = Texts.model_validate_json(body).text
    except ValidationError as error:
        faults = error.errors(include_input=False)[:MAX_INPUTS]
        _check_no_option([fault["loc"][0] for fault in faults if fault["loc"]])
        raise HTTPException(
            400,
            f"The JSON cannot be read ({faults[0]['msg'].lower()}). "
            'Send {"text": "..."}, or {"text": ["...", "..."]}.',
        ) from None
    if isinstance(given, str):
        return Uploads([Upload("body", given.encode())], False)
    check_inputs(len(given))
    return _numbered(list(map(str.encode, given)))._replace(is_list=True)


def _numbered(texts: list[bytes]) -> Uploads:
    return Uploads([Upload(f"#{n}", text) for n, text in enumerate(texts)], len(texts) > 1)


def _check_no_table(media_type: str | None) -> None:
    if media_type in ("text/csv", "text/tab-separated-values"):
        raise HTTPException(400, 'A table is not one text. Send its rows as {"text": [...]}.')


def _check_no_option(fields: Container[object]) -> None:
    if option := next(filter(fields.__contains__, PredictQuery.model_fields), None):
        raise HTTPException(400, f"Put {option} in the query, as /predict?{option}=VALUE.")
