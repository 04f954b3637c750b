"""Inference requests and responses of the Open Inference Protocol, in JSON or binary form.

JSON cannot carry a file's bytes, so there a file is base64, and a text is itself. In the binary
form, tensors follow the JSON, and each element of a BYTES tensor comes after its length.
"""

import base64
import json
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from orchestrator.serving.http.limits import MAX_INPUTS, check_text_body
from workloads.base import Json

JSON_LENGTH = "Inference-Header-Content-Length"
INPUT = "input"
MAX_COMMAS = 1000
"""Far more than a request needs. A long list would take many times its size to parse."""
USAGE = f"Send one BYTES tensor named {INPUT!r}, of 1 to {MAX_INPUTS} encoded files or texts."

Datatype = Literal["BOOL", "FP32", "BYTES"]
_LENGTH = struct.Struct("<I")


class Tensor(NamedTuple):
    """One output, with an element for each input file."""

    datatype: Datatype
    values: Sequence[Any]


class _Input(BaseModel):
    name: Literal["input"]
    datatype: Literal["BYTES"]
    shape: list[int]
    data: (
        Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[list[str]], Field(fail_fast=True)]
        | None
    ) = None


class _Output(BaseModel):
    name: str
    parameters: Json = {}


class InferenceRequest(BaseModel):
    """The JSON part of an inference request."""

    id: str | None = None
    parameters: Json = {}
    inputs: list[_Input] = Field(min_length=1, max_length=1)
    outputs: list[_Output] = []


def parse_request(
    body: bytes, json_length: str | None, takes_text: bool = False
) -> tuple[InferenceRequest, list[bytes]]:
    """Return the request and its files, or raise ValueError with the cause."""
    cut = len(body) if json_length is None else int(json_length)
    if takes_text:
        check_text_body(body[:cut])
    elif body.count(b",", 0, cut) > MAX_COMMAS:
        raise ValueError("it holds too many values")
    try:
        request = InferenceRequest.model_validate_json(body[:cut])
    except ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, fault['loc'])) or 'body'}: {fault['msg']}") from None
    [tensor] = request.inputs
    if tensor.data is None:
        files = list(islice(_unpack(body, cut), MAX_INPUTS + 1))
    else:
        texts = [text for row in tensor.data for text in ([row] if isinstance(row, str) else row)]
        files = list(map(str.encode if takes_text else _from_base64, texts))
    if not files or (len(files) <= MAX_INPUTS and len(files) != math.prod(tensor.shape)):
        raise ValueError(f"the shape is {tensor.shape}, and there are {len(files)} files")
    return request, files


def respond(request: InferenceRequest, head: Json, tensors: Mapping[str, Tensor]) -> list[bytes]:
    """Return a response's JSON, followed by each output that was asked for in binary."""
    outputs, blobs = [], []
    for wanted in request.outputs or [_Output(name=name) for name in tensors]:
        datatype, values = tensors[wanted.name]
        output: Json = {"name": wanted.name, "datatype": datatype, "shape": [len(values)]}
        if wanted.parameters.get("binary_data", request.parameters.get("binary_data_output")):
            blobs.append(_pack(datatype, values))
            output["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            output["data"] = values
        outputs.append(output)
    identity = {} if request.id is None else {"id": request.id}
    return [json.dumps(head | identity | {"outputs": outputs}).encode(), *blobs]


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.splitlines()), validate=True)
    except ValueError:
        raise ValueError("in JSON, each file is given in base64") from None


def _unpack(body: bytes, start: int) -> Iterator[bytes]:
    while start < len(body):
        first = start + _LENGTH.size
        if first > len(body) or (start := first + _LENGTH.unpack_from(body, start)[0]) > len(body):
            raise ValueError("its binary data is cut short")
        yield body[first:start]


def _pack(datatype: Datatype, values: Sequence[Any]) -> bytes:
    if datatype == "BYTES":
        return b"".join(_LENGTH.pack(len(text)) + text for text in map(str.encode, values))
    return struct.pack(f"<{len(values)}{'?' if datatype == 'BOOL' else 'f'}", *values)
