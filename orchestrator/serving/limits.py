"""How much one request may send, and how much a replica takes on at once."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastapi import HTTPException, Request
from starlette.types import Message

MAX_BODY_BYTES = 64 << 20
MAX_INPUTS = 64
AT_ONCE = {"requests": 128, "inputs": 256, "bytes": 8 * MAX_BODY_BYTES}
RETRY_SECONDS = 1
RETRY = {"Retry-After": str(RETRY_SECONDS)}

Claim = Callable[[str, int], None]
"""Takes so much of one kind in AT_ONCE, or turns the request away."""


class Capacity:
    """For use on one event loop."""

    def __init__(self) -> None:
        self._taken: Counter[str] = Counter()

    @contextmanager
    def share(self) -> Iterator[Claim]:
        """What is claimed in the block is given back at its end."""
        mine: Counter[str] = Counter()

        def claim(kind: str, amount: int) -> None:
            if self._taken[kind] + amount > AT_ONCE[kind]:
                raise HTTPException(429, "The server is at its limit. Try again shortly.", RETRY)
            self._taken[kind] += amount
            mine[kind] += amount

        try:
            yield claim
        finally:
            self._taken -= mine


def check_inputs(count: int) -> None:
    if count > MAX_INPUTS:
        raise HTTPException(413, f"A request holds at most {MAX_INPUTS} inputs. Send fewer.")
    if count == 0:
        raise HTTPException(
            400, "The request holds no input. Send one as the body, or as a multipart file."
        )


def metered(request: Request, claim: Claim) -> Request:
    """The same request, refused as soon as its body is known to pass a limit."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HTTPException(415, "The body is compressed. Send it as it is.")
    _check_body(int(request.headers.get("content-length", 0)))
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += (size := len(message.get("body", b"")))
        _check_body(received)
        claim("bytes", size)
        return message

    return Request(request.scope, receive)


def _check_body(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(
            413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less at a time."
        )
