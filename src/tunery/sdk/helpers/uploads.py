"""Uploads the datasets that an operation is given as paths or rows, and deletes them if they are not needed."""

import re
from collections.abc import Mapping
from contextlib import suppress

from tunery.schemas.files import File
from tunery.sdk.errors import APIError, TuneryError, UnreachableError
from tunery.sdk.files import ColumnNames, Rows, delete_file, upload_file
from tunery.sdk.transport.plans import Model as Reply
from tunery.sdk.transport.plans import Plan, Request, T, fetch


class Uploads:
    """The files that one operation uploads on its way."""

    def __init__(self, columns: ColumnNames | None) -> None:
        self._columns = columns
        self._ids: list[str] = []

    def file_id(self, data: Rows | File, columns: ColumnNames | None = None) -> Plan[str]:
        columns = columns or self._columns
        if isinstance(data, File) or (isinstance(data, str) and re.fullmatch("file-[0-9a-f]{24}", data)):
            if columns:
                raise TuneryError("An uploaded file keeps the columns that it was uploaded with. Leave `columns` out.")
            return data if isinstance(data, str) else data.id
        self._ids.append((yield from upload_file(data, columns=columns)).id)
        return self._ids[-1]

    def lent(self, kind: type[Reply], path: str, body: Mapping[str, object], data: Rows | File) -> Plan[Reply]:
        """The reply to a request that needs `data` as its `file` only while it lasts."""

        def ask() -> Plan[Reply]:
            return (
                yield from fetch(kind, Request("POST", path, json={**body, "file": (yield from self.file_id(data))}))
            )

        reply = yield from self.undone_if_refused(ask())
        yield from self.undo()
        return reply

    def undone_if_refused(self, plan: Plan[T]) -> Plan[T]:
        try:
            return (yield from plan)
        except UnreachableError:
            raise
        except TuneryError:
            yield from self.undo()
            raise

    def undo(self) -> Plan[None]:
        for file_id in self._ids:
            with suppress(APIError):
                yield from delete_file(file_id)
