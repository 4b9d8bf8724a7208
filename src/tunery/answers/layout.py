"""What to expect in one answer, given its model and its request."""

from dataclasses import dataclass
from typing import Literal

from tunery.families.formats.chat_format import THINK, ChatFormat, Tools
from tunery.families.formats.hermes import HERMES
from tunery.families.templates import format_of
from tunery.schemas.models import CatalogEntry


@dataclass(frozen=True)
class Layout:
    """What an answer may hold besides content, which tells the reader which markers to look for."""

    # `opened` means that the answer starts inside its reasoning, whether or not it writes the opening marker.
    reasoning: Literal["possible", "opened"] | None = None
    # `bare` means that the whole answer is one call, with no markers.
    calls: Literal["tagged", "bare"] | None = None
    chat_format: ChatFormat = HERMES
    tools: Tools = ()

    @classmethod
    def of(cls, entry: CatalogEntry, thinking: bool, tools: Tools = (), after_results: bool = False) -> "Layout":
        """Return the layout of this model's answers. `after_results` says whether the prompt ends in tool results."""
        chat_format = format_of(entry)
        prompt_opens = entry.opens_thinking or (after_results and chat_format.opens_thinking_after_results)
        opened = entry.thinking == "always" or (prompt_opens and thinking)
        possible: Literal["possible"] | None = None if entry.thinking == "never" else "possible"
        return cls("opened" if opened else possible, "tagged" if tools else None, chat_format, tools)

    @property
    def needs_special_tokens(self) -> bool:
        """Whether the answer must be decoded with its special tokens, since they may be its markers."""
        return bool(self.chat_format.special_tokens and (self.reasoning or self.calls))

    @property
    def is_plain(self) -> bool:
        """Whether the answer's text is its content, with nothing to parse."""
        return not (self.reasoning or self.calls or self.chat_format.starts_with_space)

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts at which the answer is split."""
        chat_format = self.chat_format
        reasoning = (chat_format.reasoning_opener, chat_format.reasoning_closer) if self.reasoning else ()
        if self.needs_special_tokens:  # a format with no special tokens for reasoning has the plain tags
            return chat_format.special_tokens + (reasoning if THINK in reasoning else ())
        calls = (chat_format.calls.opener, chat_format.calls.closer) if self.calls == "tagged" else ()
        return tuple(filter(None, reasoning + calls))
