"""What the readers of all formats share."""

from collections.abc import Iterator
from typing import Any

MAX_ROW_CHARACTERS = 1024 * 1024
EXAMPLE = '{"messages": [{"role": "user", "content": "..."}]}'

# Each row's place, which is its line or else its number, and what it holds.
Records = Iterator[tuple[int, Any]]


class RecordError(Exception):
    def __init__(self, place: int, problem: str) -> None:
        super().__init__(problem)
        self.place = place


def lines(file: Any) -> Iterator[tuple[int, str]]:
    """Numbered lines of a file opened with `surrogateescape`, which carries bad bytes as far as their line."""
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
