"""What a request must get past: the API key, and the limit on its size."""

import secrets

from fastapi import HTTPException, Request
from starlette.types import Message

MAX_BODY_BYTES = 64 << 20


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
