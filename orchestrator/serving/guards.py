"""Who may reach the server, and how much they may send."""

import os
import secrets

from fastapi import HTTPException, Request
from starlette.types import Message

from orchestrator.runtime.addresses import is_loopback
from workloads.errors import ExpertGateError

API_KEY_VARIABLE = "EXPERTGATE_API_KEY"
MAX_BODY_BYTES = 64 << 20


def api_key() -> str | None:
    return os.environ.get(API_KEY_VARIABLE) or None


def check_exposure(host: str, key: str | None) -> None:
    if key is None and not is_loopback(host):
        raise ExpertGateError(
            f"Serving on {host} would let other machines use the ensemble. "
            f"Set {API_KEY_VARIABLE} to a secret first, or serve on 127.0.0.1."
        )


def check_key(request: Request, key: str | None) -> None:
    if key is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
    if scheme.lower() != "bearer" or not secrets.compare_digest(
        given.encode("latin-1"), key.encode()
    ):
        raise HTTPException(
            401,
            "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'.",
            {"WWW-Authenticate": "Bearer"},
        )


def size_limited(request: Request) -> Request:
    """The same request, refused as soon as its body is known to pass the limit."""
    too_large = HTTPException(
        413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less at a time."
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > MAX_BODY_BYTES:
            raise too_large
        return message

    return Request(request.scope, receive)
