"""Configures the server's log, as plain text or as JSON lines.

The JSON form is meant for a log collector, so it never holds a key or any part of a prompt.
"""

import json
import logging
import re
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime

from sqlalchemy.exc import OperationalError

from tunery.billing.unwritten import CONTINUED
from tunery.core.errors import OutageError

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
requests = logging.getLogger("tunery.requests")


def configure(as_json: bool) -> None:
    """Send the log to stderr. Only the JSON form has a line for each request."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if as_json else TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    requests.setLevel(logging.INFO if as_json else logging.WARNING)


class TextFormatter(logging.Formatter):
    """Formats a record as text, and marks each of its lines after the first."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        return re.sub(r"\r\n?|\n", f"\n{CONTINUED}", super().format(record))


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON, with the id of the request that was being handled."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's text often quotes the value that it refused, which may come from a prompt. The text is
            # logged only for these types, which describe the server's own storage and connections.
            text_is_safe = isinstance(error, OutageError | OperationalError | OSError)
            entry["error"] = type(error).__name__ + (f": {error}" if text_is_safe else "")
            entry["stack"] = [
                f"{frame.filename}:{frame.lineno} {frame.name}" for frame in traceback.extract_tb(error.__traceback__)
            ]
        return json.dumps({name: value for name, value in entry.items() if value is not None})
