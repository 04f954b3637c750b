"""Identifies and packages this machine's copy of the code."""

import hashlib
import shutil
from functools import cache
from importlib import metadata, resources
from pathlib import Path

PACKAGES = ("orchestrator", "workloads")


@cache
def code_digest() -> str:
    """Return a digest of the source, which is the same wherever that version is installed."""
    digest = hashlib.sha256()
    for package in PACKAGES:
        for path in sorted(Path(str(resources.files(package))).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def copy_code(folder: Path) -> Path:
    """Copy the packages and their entry points into a folder, so that a node needs only
    dependencies.
    """
    for package in PACKAGES:
        litter = shutil.ignore_patterns("__pycache__")
        shutil.copytree(str(resources.files(package)), folder / package, ignore=litter)
    installed = metadata.distribution("expert-gate")
    (info := folder / f"expert_gate-{installed.version}.dist-info").mkdir()
    for name in ("METADATA", "entry_points.txt"):
        (info / name).write_text(installed.read_text(name) or "", "utf-8")
    return folder
