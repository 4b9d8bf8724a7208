"""Uploads the datasets that an operation is given as paths or rows, and deletes them if they are not needed."""

import re
from collections.abc import Mapping
from contextlib import suppress

from tunery.schemas.files import File
from tunery.sdk.errors import APIError, TuneryError, UnreachableError
from tunery.sdk.files import ColumnNames, Rows, delete_file, upload_file
from tunery.sdk.transport.plans import Model, Plan, Request, T, fetch


class Uploads:
    """Remembers the files that one operation uploads, so that they can be deleted again."""

    def __init__(self, columns: ColumnNames | None) -> None:
        self._columns = columns
        self._ids: list[str] = []

    def file_id(self, data: Rows | File, columns: ColumnNames | None = None) -> Plan[str]:
        """Return the id of the file that holds `data`, uploading it unless it is already an uploaded file."""
        columns = columns or self._columns
        if isinstance(data, File) or (isinstance(data, str) and re.fullmatch("file-[0-9a-f]{24}", data)):
            if columns:
                raise TuneryError("An uploaded file keeps the columns that it was uploaded with. Leave `columns` out.")
            return data if isinstance(data, str) else data.id
        file = yield from upload_file(data, columns=columns)
        self._ids.append(file.id)
        return file.id

    def post_with_file(
        self, schema: type[Model], path: str, body: Mapping[str, object], data: Rows | File, creates: bool = False
    ) -> Plan[Model]:
        """Post `body` with `data` as its `file`, and return the reply."""
        file_id = yield from self.file_id(data)
        return (yield from fetch(schema, Request("POST", path, json={**body, "file": file_id}, creates=creates)))

    def deleted_afterwards(self, plan: Plan[T]) -> Plan[T]:
        """Run `plan`, and delete the uploads whether it succeeds or is refused."""
        result = yield from self.deleted_if_refused(plan)
        yield from self._delete()
        return result

    def deleted_if_refused(self, plan: Plan[T]) -> Plan[T]:
        """Run `plan`, and delete the uploads if it fails. They stay if the server cannot be reached."""
        try:
            return (yield from plan)
        except UnreachableError:
            raise
        except TuneryError:
            yield from self._delete()
            raise

    def _delete(self) -> Plan[None]:
        """Delete the uploads, leaving any that the server refuses to delete."""
        for file_id in self._ids:
            with suppress(APIError):
                yield from delete_file(file_id)
