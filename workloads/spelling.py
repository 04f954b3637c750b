"""Spells options in messages as the user would type them: in Python, or on the command line."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

FLAGS = {"columns": "--column", "options": "--set"}
"""The flags that are not just the Python argument's name with hyphens."""

_command_line = False


def is_command_line() -> bool:
    """Whether this process spells options as flags. By default it spells Python's arguments."""
    return _command_line


@contextmanager
def command_line_spelling(enabled: bool = True) -> Iterator[None]:
    """Spell options as flags, in every thread, for the length of a block."""
    global _command_line
    before, _command_line = _command_line, enabled
    try:
        yield
    finally:
        _command_line = before


def option(name: str, value: object = None) -> str:
    """Spell the option with this Python name, with a value if one is given.

    >>> option("depth"), option("skip_unreadable", True), option("exclude", ["masks"])
    ('`depth`', '`skip_unreadable=True`', "`exclude=['masks']`")

    On the command line those are `--depth`, `--skip-unreadable` and `--exclude masks`.
    """
    if not _command_line:
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    flag = FLAGS.get(name, f"--{name.replace('_', '-')}")
    match value:
        case None | True:
            return flag
        case False:
            return flag.replace("--", "--no-")
        case Mapping():
            values = [f"{key}={own}" for key, own in value.items()]
        case list():
            values = value
        case _:
            values = [str(value)]
    return " ".join(f"{flag} {shlex.quote(each)}" for each in values)


def command(name: str, as_json: bool = False) -> str:
    """Spell a command, such as `expertgate tasks`, or the method of the same name."""
    if not _command_line:
        return f"`Ensemble.{name.replace(' ', '.')}()`"
    return f"`expertgate {name} {option('json')}`" if as_json else f"`expertgate {name}`"
