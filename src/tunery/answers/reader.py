"""Parses one answer into reasoning, content and tool calls, in time that is linear in its length."""

from dataclasses import dataclass, field

from tunery.answers.layout import Layout
from tunery.answers.markers import MarkerSplitter
from tunery.families.formats.chat_format import CALL, END_CALL, CallSyntax, Marker
from tunery.schemas.tools import FunctionCall


@dataclass
class Parts:
    """The reasoning, content and tool calls of an answer, or of a piece of one."""

    reasoning: str = ""
    content: str = ""
    calls: list[FunctionCall] = field(default_factory=list)


class AnswerReader:
    """Parses one answer, a piece of text at a time. The result is the same however the text is cut into pieces.

    A call that is not valid is kept as content. In every format it is put after `<tool_call>`, by which episodes and
    graders know it. Special tokens are never part of the content or the reasoning.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._format = layout.chat_format
        self._special = layout.needs_special_tokens
        self._splitter = MarkerSplitter(layout.markers, self._format.placeholders if self._special else "")
        self._translate = self._format.translator() if self._special and self._format.translator else None
        self._reasoning = _Text(skips_space=True)
        self._content = _Text(skips_space=self._format.starts_with_space)
        self._calls: list[FunctionCall] = []
        self._at_start = True  # whether only white space has been read
        self._in_reasoning = layout.reasoning == "opened"
        self._call = _OpenCall(self._format.calls, marked=False) if layout.calls == "bare" else None

    def read(self, text: str, last: bool) -> Parts:
        """Return the parts that `text` adds. Set `last` on the answer's final piece.

        An unfinished call, or text that may begin a marker, is held back until later text settles what it is.
        """
        pieces = self._splitter.split(text, last)
        if self._translate:
            ended = [""] if last else []
            pieces = [each for piece in pieces + ended for each in self._translate(piece) if each]
        for piece in pieces:
            self._read_piece(piece)
        if last and self._call:
            self._end_call(self._call, closed=False)
        # White space is held only while reasoning or a call may follow, since it is dropped before those.
        if last or not (self._layout.calls or (self._layout.reasoning and self._content.is_blank)):
            self._content.keep_space()
        parts = Parts(self._reasoning.take(), self._content.take(), self._calls)
        self._calls = []
        return parts

    def _read_piece(self, piece: str) -> None:
        if self._call:
            self._read_in_call(self._call, piece)
        elif isinstance(piece, Marker):
            self._read_marker(piece)
        elif self._in_reasoning:
            self._reasoning.add(piece)
        elif self._begins_unmarked_call(piece):
            call = piece.lstrip()
            self._content.add(piece.removesuffix(call))
            self._call = _OpenCall(self._format.calls, marked=False)
            self._call.add(call)
        else:
            self._content.add(piece)
        self._at_start = self._at_start and piece.isspace()

    def _begins_unmarked_call(self, text: str) -> bool:
        start = self._format.calls.unmarked_start
        return bool(start and self._layout.calls and self._content.is_blank and text.lstrip().startswith(start))

    def _read_marker(self, marker: Marker) -> None:
        """Act on a marker outside a call. A plain tag counts only in its place, and a special token anywhere."""
        may_call = self._special or self._format.calls.ends_reasoning or not self._in_reasoning
        if marker == self._format.reasoning_opener and self._layout.reasoning and (self._at_start or self._special):
            self._in_reasoning = True
            self._reasoning.skips_space = True
            if self._content.is_blank:
                self._content.drop_space()
        elif marker == self._format.reasoning_closer and self._in_reasoning:
            self._end_reasoning()
        elif marker == self._format.calls.opener and self._layout.calls and may_call:
            if self._in_reasoning:
                self._end_reasoning()
            self._call = _OpenCall(self._format.calls, marked=True)
        elif not self._special:
            (self._reasoning if self._in_reasoning else self._content).add(marker)

    def _end_reasoning(self) -> None:
        self._in_reasoning = False
        self._reasoning.drop_space(separator="\n")  # the newline is written only if more reasoning follows
        self._content.skips_space = self._content.skips_space or self._content.is_blank

    def _read_in_call(self, call: "_OpenCall", piece: str) -> None:
        syntax = self._format.calls
        ends_call = syntax.closer if call.marked and syntax.closer else syntax.opener
        if not (isinstance(piece, Marker) and piece == ends_call) or call.is_in_string():
            call.add(piece)
            return
        self._end_call(call, closed=True)
        if piece == syntax.opener:
            self._call = _OpenCall(syntax, marked=True)

    def _end_call(self, call: "_OpenCall", closed: bool) -> None:
        """Parse the call that has been collected, or else add its text to the content."""
        self._call = None
        text = "".join(call.pieces)
        try:
            parsed = self._format.calls.parse(text, self._layout.tools)
        except ValueError:
            shown = self._splitter.without_markers(text) if self._special else text
            self._content.add(f"{CALL}{shown}{END_CALL if closed else ''}" if call.marked else shown)
            return
        self._calls += parsed.calls
        self._content.drop_space()
        self._content.skips_space = True
        self._content.add(self._splitter.without_markers(parsed.rest))


class _Text:
    """An answer's reasoning or its content. White space at its end is held back, since a marker may have it dropped."""

    def __init__(self, skips_space: bool) -> None:
        self.skips_space = skips_space  # whether white space that comes next is dropped
        self.is_blank = True
        self._ready: list[str] = []
        self._space: list[str] = []

    def add(self, text: str) -> None:
        if self.skips_space:
            text = text.lstrip()
        if words := text.rstrip():
            self.keep_space()
            self._ready.append(words)
            self.skips_space = False
            self.is_blank = False
        self._space.append(text[len(words) :])

    def keep_space(self) -> None:
        self._ready += self._space
        self._space = []

    def drop_space(self, separator: str = "") -> None:
        """Drop the white space that is held. `separator` takes its place, unless there is no text to separate."""
        self._space = [] if self.is_blank else [separator]

    def take(self) -> str:
        """Return the text that is settled and has not been taken yet."""
        text = "".join(self._ready)
        self._ready = []
        return text


class _OpenCall:
    """The text of a call that has not ended yet. `marked` says whether an opening marker came before it."""

    def __init__(self, syntax: CallSyntax, marked: bool) -> None:
        self.marked = marked
        self.pieces: list[str] = []
        self._quotes = syntax.quotes
        self._quote_count = 0
        self._counted_pieces = 0

    def add(self, piece: str) -> None:
        self.pieces.append(piece)

    def is_in_string(self) -> bool:
        """Return whether the text ends inside a string. Each part of it is searched for quotes only once."""
        if self._quotes:
            uncounted = "".join(self.pieces[self._counted_pieces :])
            self._quote_count += sum(map(bool, self._quotes.findall(uncounted)))
            self._counted_pieces = len(self.pieces)
        return self._quote_count % 2 == 1
