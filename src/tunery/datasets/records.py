"""What the readers of all formats share. A record is a row as its file holds it, before it is checked."""

from collections.abc import Iterator
from typing import Any

MAX_ROW_CHARACTERS = 1024 * 1024
EXAMPLE = '{"messages": [{"role": "user", "content": "..."}]}'

# A reader yields each record with its place: its line, or its number in a format that has no lines.
Records = Iterator[tuple[int, Any]]


class RecordError(Exception):
    """A problem with the record at `place`. `rows.read_rows` turns it into an error for the user."""

    def __init__(self, place: int, problem: str) -> None:
        super().__init__(problem)
        self.place = place


def lines(file: Any) -> Iterator[tuple[int, str]]:
    """Yield a file's lines with their numbers, and refuse any that is too long or is not UTF-8 text.

    Open the file with `errors="surrogateescape"`, so that a bad byte gets this far and is reported with its line.
    """
    for number, text in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), start=1):
        if len(text.rstrip("\r\n")) > MAX_ROW_CHARACTERS:
            raise RecordError(number, f"longer than {MAX_ROW_CHARACTERS:,} characters. Shorten the row.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RecordError(number, "not UTF-8 text. Save the file as UTF-8.") from None
        if "\0" in text:
            raise RecordError(number, "holds NUL bytes, as UTF-16 and binary files do. Save the file as text in UTF-8.")
        yield number, text
