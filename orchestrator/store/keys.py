"""API keys, each of which reaches one namespace.

They are kept beside the log and not in it, so that no rollback, pin or damaged entry can revive
one. A key is an empty file whose name holds its hash, so one listing reads them all.
"""

import hashlib
import re
import secrets
import time
from datetime import UTC, datetime
from typing import NamedTuple

from orchestrator.schemas import KeyRecord, NewKey
from orchestrator.store.files import Files
from orchestrator.store.records import NAMESPACE_NAME
from workloads.errors import ExpertGateError
from workloads.spelling import command

FOLDER = "keys"
PREFIX = "eg_"
REVOKED = ".revoked"
NAME = re.compile(rf"([0-9a-f]{{12}})_(\d{{10}})_([0-9a-f]{{64}})_({NAMESPACE_NAME})\.key")


class Key(NamedTuple):
    """A key as the store keeps it."""

    id: str
    created: str
    """In seconds since 1970."""
    hash: str
    """The SHA-256 of the key. The key is 256 random bits, so a slow hash would add nothing."""
    namespace: str


class KeyRing:
    """A store's keys, as of the last `refresh`. Other threads may read it meanwhile."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._revoked: set[str] = set()
        self.is_required = False
        """Whether the store has ever had a key. Revoking them all does not open it again."""
        self.refresh()

    def refresh(self) -> None:
        """List the keys again."""
        names = self._files.list(FOLDER)
        self._revoked |= {name.removesuffix(REVOKED) for name in names if name.endswith(REVOKED)}
        keys = [Key(*found.groups()) for found in map(NAME.fullmatch, names) if found]
        self._by_hash = {key.hash: key for key in keys}
        self.namespaces = {key.namespace for key in keys}
        self.is_required |= bool(keys or self._revoked)

    def find(self, secret: bytes) -> Key | None:
        """Return the key that a caller has sent, unless it is wrong or revoked."""
        key = self._by_hash.get(hashlib.sha256(secret).hexdigest())
        return key if key and key.id not in self._revoked else None

    def records(self) -> list[KeyRecord]:
        """Describe every key, oldest first."""
        keys = sorted(self._by_hash.values(), key=lambda key: (key.created, key.id))
        return list(map(self._describe, keys))

    def add(self, namespace: str) -> NewKey:
        """Make a key. This is the only time that it can be read."""
        secret = f"{PREFIX}{(key_id := secrets.token_hex(6))}_{secrets.token_urlsafe(32)}"
        digest = hashlib.sha256(secret.encode()).hexdigest()
        key = Key(key_id, f"{int(time.time()):010}", digest, namespace)
        self._files.create(f"{FOLDER}/{'_'.join(key)}.key", b"")
        return {"id": key_id, "key": secret}

    def revoke(self, key_id: str) -> KeyRecord:
        """Stop a key for good."""
        if not (key := next((k for k in self._by_hash.values() if k.id == key_id), None)):
            raise ExpertGateError(
                f"The store has no key with that id. {command('keys list')} lists their ids.",
                "invalid_option",
            )
        self._files.create(f"{FOLDER}/{key.id}{REVOKED}", b"")
        self._revoked.add(key.id)
        return self._describe(key)

    def _describe(self, key: Key) -> KeyRecord:
        return {
            "id": key.id,
            "namespace": key.namespace,
            "time": datetime.fromtimestamp(int(key.created), UTC).isoformat(),
            "revoked": key.id in self._revoked,
        }
