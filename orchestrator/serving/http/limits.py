"""How much one request may send, and how much a replica takes on at once."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from fastapi import HTTPException, Request
from starlette.types import Message

MAX_BODY_BYTES = 64 << 20
MAX_TEXT_BODY_BYTES = 4 << 20
"""For texts in JSON or a form, which take many times their size to parse."""
MAX_INPUTS = 64
AT_ONCE = {"requests": 128, "inputs": 256, "bytes": 8 * MAX_BODY_BYTES}
HEADROOM = 2
"""A multiple of AT_ONCE, up to which a caller still gets its share while others hold the rest."""
RETRY_SECONDS = 1
RETRY = {"Retry-After": str(RETRY_SECONDS)}

Reserve = Callable[[str, int], None]
"""Reserves an amount of one resource in AT_ONCE, or refuses the request with a 429."""


class Capacity:
    """Admission control: counts what the requests in flight hold. Use it on one event loop."""

    def __init__(self) -> None:
        self._taken: Counter[str] = Counter()
        self._held: dict[Hashable, Counter[str]] = {}

    @contextmanager
    def reservation(self, caller: Hashable) -> Iterator[Reserve]:
        """Admit a request, and provide a function that reserves more until the end of the block."""
        held, mine = self._held.setdefault(caller, Counter()), Counter[str]()

        def reserve(kind: str, amount: int) -> None:
            limit, total, own = AT_ONCE[kind], self._taken[kind] + amount, held[kind] + amount
            is_only_request = held["requests"] == mine["requests"] and own <= limit
            is_fair = is_only_request or own <= limit / len(self._held)
            if total > (HEADROOM * limit if is_fair else limit):
                raise HTTPException(429, "The server is at its limit. Try again shortly.", RETRY)
            for counter in (self._taken, held, mine):
                counter[kind] += amount

        try:
            reserve("requests", 1)
            yield reserve
        finally:
            self._taken -= mine
            held -= mine
            if not held:
                del self._held[caller]


def check_inputs(count: int) -> None:
    """Refuse a request with no inputs, or with too many."""
    if count > MAX_INPUTS:
        raise HTTPException(413, f"A request holds at most {MAX_INPUTS} inputs. Send fewer.")
    if count == 0:
        raise HTTPException(
            400, "The request holds no input. Send one as the body, or as a multipart file."
        )


def check_text_body(body: bytes) -> None:
    """Refuse a large body of texts, before it is parsed."""
    _check_body(len(body), MAX_TEXT_BODY_BYTES)


def metered(request: Request, reserve: Reserve) -> Request:
    """Wrap a request, so that it is refused as soon as its body is known to pass a limit."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HTTPException(415, "The body is compressed. Send it as it is.")
    _check_body(int(request.headers.get("content-length", 0)))
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += (size := len(message.get("body", b"")))
        _check_body(received)
        reserve("bytes", size)
        return message

    return Request(request.scope, receive)


def _check_body(size: int, limit: int = MAX_BODY_BYTES) -> None:
    if size > limit:
        raise HTTPException(413, f"The body is larger than {limit >> 20} MiB. Send less at a time.")
