"""How a dataset's columns become a prompt."""

from tunery.schemas.base import Input, Name


class Columns(Input):
    """The columns that hold each row's messages. Case makes no difference."""

    user: Name | None = None
    system: Name | None = None
    assistant: Name | None = None  # read by supervised jobs alone


class Dataset(Input):
    """What a reader needs to know besides a file's bytes."""

    filename: str = "rows.jsonl"
    columns: Columns | None = None
    supervised: bool = False
