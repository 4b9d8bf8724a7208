"""Keeps two types importable under the names that users' annotations give them. They are defined in `files.py`."""

from tunery.sdk.files import ColumnNames, Rows

__all__ = ["ColumnNames", "Rows"]
