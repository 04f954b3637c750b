"""Rules that hold across the whole source."""

import ast
import re
from pathlib import Path
from typing import get_args

from workloads.errors import ErrorCode

ROOT = Path(__file__).parents[1]
SOURCE = {
    str(path.relative_to(ROOT)): path.read_text()
    for package in ("orchestrator", "workloads")
    for path in (ROOT / package).rglob("*.py")
}


def files_matching(pattern):
    return {name for name, text in SOURCE.items() if re.search(pattern, text)}


def messages(text):
    """A module's string literals, but for its docstrings."""
    nodes = list(ast.walk(ast.parse(text)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    literals = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return [node.value for node in literals if isinstance(node.value, str)]


def test_one_file_reaches_into_rays_private_parts():
    assert files_matching(r"\bray\b[\w.]*\._[a-z]|from ray\S* import .*\b_") == {
        "orchestrator/runtime/internals.py"
    }


def test_the_source_uses_no_mock():
    assert not files_matching(r"\bunittest\b")


def test_only_the_command_line_spells_its_own_flags():
    flags = set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", (ROOT / "docs/commands.md").read_text()))
    pattern = re.compile(rf" ({'|'.join(flags)})\b")
    found = {
        (name, message)
        for name, text in SOURCE.items()
        if not name.startswith("orchestrator/cli/")
        for message in messages(text)
        if pattern.search(message)
    }
    assert not found


def test_every_error_code_is_documented():
    documented = (ROOT / "docs/python.md").read_text()
    assert [code for code in get_args(ErrorCode) if f"| `{code}` |" not in documented] == []
