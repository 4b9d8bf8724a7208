"""Reads a dataset in any of its formats, one checked row at a time.

Whatever the file's layout, every row comes out as a JSON object with `messages`. For a reinforcement job they end
where the model answers, and the row keeps its other fields for the grader. For a supervised job they end with the
answer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from tunery.datasets.containers.formats import open_records
from tunery.datasets.conversations import Conversation, Prompt
from tunery.datasets.layouts.items import to_item
from tunery.datasets.layouts.prompts import prompt_columns
from tunery.datasets.records import EXAMPLE, MAX_ROW_CHARACTERS, RecordError
from tunery.schemas.base import InvalidInputError
from tunery.schemas.datasets import READER_VERSION, Columns, Dataset
from tunery.schemas.estimates import MAX_VALIDATION_ROWS
from tunery.schemas.messages import ChatMessage

MAX_ROWS = {"training_file": 500_000, "validation_file": MAX_VALIDATION_ROWS, "file": 500_000}
MAX_SKIPPED_ROWS = 500_000
# Parquet and workbooks compress, so the limit on an upload does not bound what it holds.
MAX_TOTAL_CHARACTERS = 2 * 1024**3
_CLI_HINT = " (On the command line, columns[X]=Y is --columns 'X=Y'.)"


@dataclass(frozen=True, slots=True)
class Row:
    """One checked row. It is kept as JSON text and parsed on use, because parsed JSON takes many times the memory."""

    line: int  # or its number, in a file that has no lines
    text: str
    unit: str = "line"  # what `line` counts: "line" or "row"

    @property
    def item(self) -> dict[str, Any]:
        """The whole row, which is what a grader receives. It always has `messages`."""
        item: dict[str, Any] = from_json(self.text)
        return item

    @property
    def opening(self) -> Prompt:
        """The conversation that the model continues, with the tools that the row offers."""
        return Prompt.model_validate(self.item)

    @property
    def messages(self) -> Sequence[ChatMessage]:
        return self.opening.messages

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        return self.opening.template_tools

    @property
    def conversation(self) -> Conversation:
        """The row as a supervised job reads it. Use this in place of `messages` for such a job."""
        return Conversation.model_validate(self.item)

    @property
    def prompt(self) -> str:
        return self.opening.text

    @property
    def fingerprint(self) -> bytes:
        """A hash that is equal for conversations that differ only in case or spacing."""
        return self.opening.fingerprint

    def error(self, param: str, problem: str) -> InvalidInputError:
        """Return an error that names this row's place in the file that the request's field `param` gave."""
        return InvalidInputError(f"{param}, {self.place}: {problem}", param)

    @property
    def place(self) -> str:
        """Where the row is in its file, as in "line 12"."""
        return f"{self.unit} {self.line}"


def read_rows(path: Path, param: str, dataset: Dataset | None = None) -> Iterator[Row]:
    """Yield each checked row, and raise InvalidInputError at the first bad one.

    `param` is the request's field that named the file, such as "training_file". It sets the limit on rows, and errors
    quote it.
    """
    dataset = dataset or Dataset(reader_version=READER_VERSION)
    max_rows = MAX_ROWS[param.rpartition(".")[2]]  # a task's file is called `tasks.NAME.training_file`
    unit = "line"
    count = size = skipped = 0
    try:
        records, unit, is_table, _ = open_records(path, dataset, prompt_columns(dataset.columns or Columns()))
        for line, record in records:
            item = to_item(line, record, dataset, is_table)
            if item is None:
                skipped += 1
                if skipped > MAX_SKIPPED_ROWS:
                    raise RecordError(line, f"at most {MAX_SKIPPED_ROWS:,} rows can be left out. Remove some.")
                continue
            text = to_json(item, inf_nan_mode="null").decode()
            count += 1
            size += len(text)
            if count > max_rows:
                raise RecordError(line, f"this file may have at most {max_rows:,} rows. Remove some.")
            # A prompt that came from other fields is in the row twice.
            if len(text) > 2 * MAX_ROW_CHARACTERS + 100 or size > MAX_TOTAL_CHARACTERS:
                raise RecordError(line, "the row, or the file's rows together, hold too much text. Shorten them.")
            yield Row(line, text, unit)
    except RecordError as error:
        place = f", {unit} {error.place}" if error.place else ""
        hint = _CLI_HINT if "`columns[" in str(error) else ""
        raise InvalidInputError(f"{param}{place}: {error}{hint}", param) from None
    if skipped and not count:
        raise InvalidInputError(f"{param}: every row is suspect, and has been left out.", param)
    if is_table and not count:
        raise InvalidInputError(f"{param} is empty but for its header. Add rows below that.", param)
    if not count:
        raise InvalidInputError(f"{param} is empty. Write one row on each line, such as {EXAMPLE}", param)
