"""The server's log. As JSON it is for a collector, and so holds no key and nothing of a prompt."""

import json
import logging
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime

from sqlalchemy.exc import OperationalError

from tunery.core.errors import OutageError

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
requests = logging.getLogger("tunery.requests")


def configure(as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if as_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    requests.setLevel(logging.INFO if as_json else logging.WARNING)


class JsonFormatter(logging.Formatter):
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
            # Most errors quote the value that they refuse. These speak only of our own machinery.
            safe = isinstance(error, OutageError | OperationalError | OSError)
            entry["error"] = type(error).__name__ + (f": {error}" if safe else "")
            entry["stack"] = [
                f"{frame.filename}:{frame.lineno} {frame.name}" for frame in traceback.extract_tb(error.__traceback__)
            ]
        return json.dumps({name: value for name, value in entry.items() if value is not None})
