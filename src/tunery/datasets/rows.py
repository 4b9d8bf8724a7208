"""Reads a JSONL file of prompts, one row at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json

from tunery.schemas.base import InvalidInputError, explain
from tunery.schemas.messages import Message

MAX_LINE_CHARACTERS = 1024 * 1024
MAX_ROWS = {"training_file": 50_000, "validation_file": 1_000}
EXAMPLE = '{"messages": [{"role": "user", "content": "..."}]}'


@dataclass(frozen=True, slots=True)
class Row:
    """Kept as text and parsed on use: parsed JSON takes many times the memory."""

    line: int
    text: str

    @property
    def item(self) -> dict[str, Any]:
        """The whole row, which is what a grader receives."""
        item: dict[str, Any] = from_json(self.text)
        return item

    @property
    def messages(self) -> list[Message]:
        return _Prompt.model_validate_json(self.text).messages


class _Prompt(BaseModel):
    messages: list[Message] = Field(min_length=1, fail_fast=True)


def read_rows(path: Path, param: str) -> Iterator[Row]:
    """Yield each checked row. `param` says which of a job's files this is."""
    count = 0
    # Bytes that are not UTF-8 are carried as far as their line, so that the error can name it.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for line, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
            if len(text.rstrip("\n")) > MAX_LINE_CHARACTERS:
                raise row_error(param, line, f"longer than {MAX_LINE_CHARACTERS:,} characters. Shorten the row.")
            if not (text := text.strip()):
                continue
            if problem := _problem(text):
                raise row_error(param, line, problem)
            if (count := count + 1) > MAX_ROWS[param]:
                raise row_error(param, line, f"this file may have at most {MAX_ROWS[param]:,} rows. Remove some.")
            yield Row(line, text)
    if not count:
        raise InvalidInputError(f"{param} is empty. Write one row on each line, such as {EXAMPLE}", param)


def row_error(param: str, line: int, problem: str) -> InvalidInputError:
    return InvalidInputError(f"{param}, line {line}: {problem}", param)


def _problem(text: str) -> str | None:
    try:
        item = from_json(text.encode())
    except UnicodeEncodeError:
        return "not UTF-8 text. Save the file as UTF-8."
    except ValueError as error:
        if "\0" in text:
            return "holds NUL bytes, as UTF-16 and binary files do. Save the file as JSONL in UTF-8."
        if "recursion limit" in str(error):
            return "nested more than 200 levels deep. Flatten the row."
        cause = str(error).replace("line 1 ", "")
        return f"not valid JSON ({cause}). Write one whole JSON object on each line, with no array around them."
    if not isinstance(item, dict):
        return f"not a JSON object. Write one object on each line, with no array around them: {EXAMPLE}"
    if "messages" not in item:
        return f"messages: this field is required, as in {EXAMPLE}"
    if item.get("tools"):
        return "tools: training with tools is not supported. Remove or rename the field."
    try:
        messages = _Prompt.model_validate(item).messages
    except ValidationError as error:
        return explain(error.errors()).message
    if messages[-1].role != "user":
        return (
            f"messages[{len(messages) - 1}].role: the last message must be the user's, because the model writes "
            "the answer. Put a reference answer in a field of its own, where the grader can read it."
        )
    return None
