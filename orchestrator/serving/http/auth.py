"""Who a request is from, and which namespace it may use."""

import os
import secrets
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple
from urllib.parse import urlsplit

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request

from orchestrator.runtime.addresses import is_loopback
from orchestrator.store.keys import PREFIX, KeyRing
from orchestrator.store.records import check_namespace
from workloads.errors import ExpertGateError
from workloads.spelling import command

API_KEY_VARIABLE = "EXPERTGATE_API_KEY"


class OperatorKeys(NamedTuple):
    """The keys that reach every namespace."""

    configured: SecretStr | None = None
    """From the environment. With it, every request needs a key."""
    process: SecretStr | None = None
    """Of the process that started the server, which must see its health whatever keys it has."""


class Caller(NamedTuple):
    """The source of a request. Callers share a server fairly."""

    namespace: str
    key_id: str | None = None
    """None for the operator."""


def api_key() -> SecretStr | None:
    """Read the key from the environment, without the white space that a secret's file often has."""
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    return SecretStr(key) if key else None


@cache
def process_key() -> SecretStr:
    """Return a key that only this process and the servers that it starts know."""
    return SecretStr(secrets.token_hex(32))


@dataclass(frozen=True)
class Access:
    """Authenticates requests: by a key or, where there is none, by being from this machine."""

    operator: OperatorKeys
    keys: KeyRing
    namespace: str
    """The one that the operator's requests use, unless they name another."""

    @property
    def needs_key(self) -> bool:
        """Whether a request without a key is refused."""
        return bool(self.operator.configured) or self.keys.is_required

    def check_exposure(self, host: str) -> None:
        """Refuse to listen beyond loopback without a key."""
        if not self.needs_key and not is_loopback(host):
            raise ExpertGateError(
                f"Serving on {host} would let other machines use the ensemble. Set "
                f"{API_KEY_VARIABLE} to a secret first, make a key with {command('keys add')}, "
                "or serve on 127.0.0.1.",
                "invalid_option",
            )

    def caller(self, request: Request) -> Caller:
        """Identify a request's source, or raise the error for one that may not use the server."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
        secret = given.strip(" ").encode("latin-1") if scheme.lower() == "bearer" else b""
        named = set(request.query_params.getlist("namespace"))
        if key := self.keys.find(secret):
            if named - {key.namespace}:
                raise HTTPException(403, "This key reaches only its own namespace. Name no other.")
            return Caller(key.namespace, key.id)
        self._check_operator(request, secret)
        if len(named) > 1:
            raise ExpertGateError("A request is for one namespace. Name one.", "invalid_option")
        return Caller(check_namespace(named.pop()) if named else self.namespace)

    def is_refused(self, request: Request) -> bool:
        """Whether a request lacks the right to any route but the health checks."""
        try:
            self.caller(request)
        except HTTPException:
            return True
        return False

    def _check_operator(self, request: Request, secret: bytes) -> None:
        own = (key.get_secret_value().encode() for key in self.operator if key)
        if any(secrets.compare_digest(secret, key) for key in own):
            return
        # A store's first key may not have been read yet, and must not pass for the operator's.
        if self.needs_key or secret.startswith(PREFIX.encode()):
            raise HTTPException(
                401,
                "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'.",
                {"WWW-Authenticate": "Bearer"},
            )
        # A site that points its own name at 127.0.0.1 could use the server through a browser.
        if not _names_loopback(request.headers.get("host", "localhost")):
            raise HTTPException(
                403,
                "With no API key, the server answers only to the names localhost and 127.0.0.1. "
                f"Use one of those, or start it with {API_KEY_VARIABLE} set.",
            )
        if request.method == "POST":
            check_same_origin(request.headers)


def check_same_origin(headers: Headers) -> None:
    """Refuse a request that a browser has sent for another web site."""
    if site := headers.get("sec-fetch-site"):
        is_own = site in ("same-origin", "none")
    else:  # a browser sends that header only to loopback and over TLS
        is_own = "origin" not in headers or headers["origin"].partition("://")[2] == headers.get(
            "host"
        )
    if not is_own:
        raise HTTPException(403, "Another web site sent this request. Use the server's own page.")


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
