"""Splits streamed text at its markers, which may arrive a character at a time."""

import re
from functools import cache

from tunery.families.formats.chat_format import Marker

_START_OF_PLACEHOLDER = re.compile(r"<\|?\w{0,32}\|?")


class MarkerSplitter:
    """Splits one answer into markers and text. Whatever the pattern `placeholders` matches is a marker too."""

    def __init__(self, markers: tuple[str, ...], placeholders: str) -> None:
        self._markers = markers
        self._placeholders = placeholders
        self._pattern = _pattern(markers, placeholders)
        self._held = ""

    def split(self, text: str, last: bool) -> list[str]:
        """Return the pieces that `text` completes, none of them empty. What may begin a marker is held back."""
        text = self._held + text
        tail = text[max(text.rfind("<"), text.rfind("["), 0) :]
        self._held = tail if not last and self._may_grow(tail) else ""
        pieces = self._pattern.split(text[: len(text) - len(self._held)])
        return [Marker(piece) if index % 2 else piece for index, piece in enumerate(pieces) if piece]

    def without_markers(self, text: str) -> str:
        return self._pattern.sub("", text)

    def _may_grow(self, tail: str) -> bool:
        if self._placeholders and _START_OF_PLACEHOLDER.fullmatch(tail):
            return True
        return any(marker != tail and marker.startswith(tail) for marker in self._markers)


@cache
def _pattern(markers: tuple[str, ...], placeholders: str) -> re.Pattern[str]:
    choices = [re.escape(marker) for marker in sorted(markers, key=len, reverse=True)]
    if placeholders:
        choices.append(placeholders)
    return re.compile(f"({'|'.join(choices) or '(?!)'})")
