"""The settings that say how to read a dataset file, and which of its columns make the prompt."""

from tunery.schemas.base import Input, Name


class Columns(Input):
    """The columns that hold each row's messages. Their names are matched without regard to case."""

    user: Name | None = None
    system: Name | None = None
    assistant: Name | None = None  # only supervised jobs read this column


class Dataset(Input):
    """What is needed to read a dataset file, besides its bytes."""

    filename: str = "rows.jsonl"
    columns: Columns | None = None
    supervised: bool = False
