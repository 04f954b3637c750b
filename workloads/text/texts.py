"""Reads one text, from a string, a file or an upload."""

from pathlib import Path

from workloads.errors import ExpertGateError, first_line

MAX_FILE_BYTES = 64 << 20

TextSource = str | bytes | Path


def to_text(source: object) -> str:
    """Return a text without the space round it. An empty one is an error."""
    try:
        if isinstance(source, Path):
            if source.stat().st_size > MAX_FILE_BYTES:
                raise ExpertGateError(
                    f"A file of one text is at most {MAX_FILE_BYTES >> 20} MiB. Shorten it."
                )
            source = source.read_bytes()
        if isinstance(source, bytes):
            source = source.decode("utf-8-sig")
        if not isinstance(source, str | None):
            raise ExpertGateError(f"A {type(source).__name__} is not a text. Give a string.")
        if b"\0" in (text := (source or "").strip()).encode():  # binary, or UTF-16 with no mark
            raise UnicodeError
    except UnicodeError:
        raise ExpertGateError("This is not UTF-8 text. Save it as plain text in UTF-8.") from None
    except OSError as error:
        raise ExpertGateError(f"It cannot be read ({first_line(error)}). Check the path.") from None
    if not text:
        raise ExpertGateError("The text is empty. Write something, or leave it out.")
    return text
