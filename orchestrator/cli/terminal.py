"""Writes to the terminal, and asks on it. Names come from users' files, so all text is escaped."""

import json as jsonlib
import logging
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table


def json(result: Any) -> None:
    """Print any result as one line of JSON."""
    print(jsonlib.dumps(result), flush=True)


def fail(message: str, code: str | None = None) -> None:
    """Print an error, with its code."""
    first, *rest = f"{message} [{code}]".splitlines() if code else message.splitlines()
    print_error(f"Error: {first}")
    for line in rest:
        print_error(f"  {line}")


class LogHandler(logging.Handler):
    """Prints log records to standard error, for `--verbose`."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s", "%H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        """Print one record."""
        print_error(self.format(record))


def confirm(consequence: str) -> bool:
    """Ask on the terminal whether to go on. Without a terminal, the answer is no."""
    try:
        return sys.stdin.isatty() and typer.confirm(f"{escape(consequence)} Go on?", err=True)
    except typer.Abort:
        raise KeyboardInterrupt from None


def print_table(
    headers: list[str], rows: Iterable[Sequence[str]], last: Sequence[str] = ()
) -> None:
    """Print a table, with its `last` row in bold."""
    table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*map(escape, row))
    if last:
        table.add_row(*last, style="bold")
    # Wide enough for any row: a name that is cut short cannot be copied.
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)


def print_line(line: str) -> None:
    """Print to standard output."""
    print(escape(line), flush=True)


def print_error(line: str) -> None:
    """Print to standard error."""
    print(escape(line), file=sys.stderr)


def print_indented(text: str) -> None:
    """Print an indented paragraph, wrapped if it goes to a terminal."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    print(textwrap.indent(textwrap.fill(escape(text), width - 2), "  "), flush=True)


def escape(text: str) -> str:
    """Escape control characters."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
