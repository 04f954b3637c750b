"""Authentication: the API key or, with none, a check that the caller is on this machine."""

import os
import secrets
from urllib.parse import urlsplit

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from orchestrator.runtime.addresses import is_loopback
from workloads.errors import ExpertGateError

API_KEY_VARIABLE = "EXPERTGATE_API_KEY"


def api_key() -> SecretStr | None:
    """Read the key from the environment, without the white space that a secret's file often has."""
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    return SecretStr(key) if key else None


def check_exposure(host: str, key: SecretStr | None) -> None:
    """Refuse to listen beyond loopback without a key."""
    if key is None and not is_loopback(host):
        raise ExpertGateError(
            f"Serving on {host} would let other machines use the ensemble. "
            f"Set {API_KEY_VARIABLE} to a secret first, or serve on 127.0.0.1.",
            "invalid_option",
        )


def access_error(headers: Headers, key: SecretStr | None) -> HTTPException | None:
    """Return the error for a caller who may not use the server, or None for one who may."""
    if key is None:
        # A site that points its own name at 127.0.0.1 could use the server through a browser.
        if _names_loopback(headers.get("host", "localhost")):
            return None
        return HTTPException(
            403,
            "With no API key, the server answers only to the names localhost and 127.0.0.1. "
            f"Use one of those, or start it with {API_KEY_VARIABLE} set.",
        )
    scheme, _, given = headers.get("authorization", "").partition(" ")
    # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
    if scheme.lower() == "bearer" and secrets.compare_digest(
        given.strip(" ").encode("latin-1"), key.get_secret_value().encode()
    ):
        return None
    return HTTPException(
        401,
        "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'.",
        {"WWW-Authenticate": "Bearer"},
    )


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
