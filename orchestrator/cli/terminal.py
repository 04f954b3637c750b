"""Writes to the terminal, and asks on it. Names come from users' files, so all text is escaped."""

import json as jsonlib
import logging
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import typer
from rich.cells import cell_len, set_cell_size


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
    """Print a table, with its `last` row in bold. Rich's own takes minutes for 100,000 rows."""
    cells = [headers, *([*map(escape, row)] for row in rows), *[last] * bool(last)]
    widths = [max(map(cell_len, column)) for column in zip_longest(*cells, fillvalue="")]
    head, *lines = ("   ".join(map(set_cell_size, row, widths)) for row in cells)
    lines[-1:] = [typer.style(lines[-1], bold=True)] if last else lines[-1:]
    typer.echo("\n".join([typer.style(head, bold=True), "─" * cell_len(head), *lines]))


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
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
