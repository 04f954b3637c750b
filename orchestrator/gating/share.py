"""Which of several holders has which gate."""

import hashlib
from functools import lru_cache
from typing import NamedTuple


class Share(NamedTuple):
    """By rendezvous hashing: when a holder or a task comes or goes, no other's gates move."""

    holder: str
    holders: tuple[str, ...]

    def includes(self, task: str) -> bool:
        return len(self.holders) == 1 or _holder(task, self.holders) == self.holder


WHOLE = Share("", ("",))


@lru_cache(1 << 17)
def _holder(task: str, holders: tuple[str, ...]) -> str:
    return max(holders, key=lambda holder: hashlib.sha256(f"{holder}/{task}".encode()).digest())
