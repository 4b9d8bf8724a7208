"""Names in the log the charges that could not be written to the ledger, and bills them from that log later.

The ledger takes each charge once. So it is safe to log a charge that may yet be written, and to bill a log twice.
"""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence

from pydantic import TypeAdapter, ValidationError

from tunery.billing import ledger
from tunery.billing.archive import parts
from tunery.billing.ledger import Charge
from tunery.core.blobs import BlobStore
from tunery.core.database import Database
from tunery.core.errors import StartupError

log = logging.getLogger(__name__)

MARKER = "Unwritten charge"
# In the text log, this begins each later line of a message, so that no quoted text can pass for a record of its own.
CONTINUED = "  ... "
# Where the server's part of a line starts. A tool that collects logs may have put a prefix before it.
_START = re.compile(rf'\d\d:\d\d:\d\d,\d{{3}} [A-Z]+ |{{"|{re.escape(CONTINUED)}')
_CHARGE = TypeAdapter(Charge)


def log_charges(charges: Sequence[Charge], summary: str) -> None:
    """Log a summary, which completes "3 charge(s) ...", and then each charge in full on a line of its own."""
    if charges:
        log.error("%d charge(s) %s. `tunery bill-log` bills them from the lines below.", len(charges), summary)
    for charge in charges:
        log.error("%s %s", MARKER, json.dumps(vars(charge)))


def bill_log(db: Database, blobs: BlobStore, lines: Iterable[str]) -> tuple[int, int]:
    """Write the charges that a log names. Return how many it names, and how many the ledger and its archive lacked."""
    unbilled = {(each.tenant_id, each.meter, each.source_key): each for each in _read(lines)}
    named = len(unbilled)
    checked: set[str] = set()
    # More of the ledger may be archived while the parts are being read, so they are listed again before the write.
    while True:
        with db.write() as session:
            found = parts.covering(session, [(each.tenant_id, each.created_at) for each in unbilled.values()])
            unchecked = {part.id: part for own in found for part in own if part.id not in checked}
            if not unchecked:
                return named, ledger.append(session, list(unbilled.values()))
        for part in unchecked.values():
            for row in parts.read(blobs, part):
                unbilled.pop((row["tenant_id"], row["meter"], row["source_key"]), None)
        checked.update(unchecked)


def _read(lines: Iterable[str]) -> Iterator[Charge]:
    """Yield the charges in a log of either format.

    A charge counts only at the start of a record's message, since other messages may quote what a tenant wrote.
    """
    for number, line in enumerate(lines, 1):
        if f"{MARKER} {{" not in line:
            continue
        try:
            message = _message(line)
            if message.startswith(MARKER):
                yield _CHARGE.validate_json(message.removeprefix(MARKER))
        except (ValidationError, ValueError, KeyError):
            raise StartupError(
                f"Line {number} names a charge that cannot be read. Give each record a line, as the server wrote it."
            ) from None


def _message(line: str) -> str:
    """Return the message of the record that starts on a line, or nothing if the line continues an earlier record."""
    start = _START.search(line)
    if not start:
        raise ValueError("the line holds no record")
    if start[0] == CONTINUED:
        return ""
    return str(json.loads(line[start.start() :])["message"]) if start[0] == '{"' else line[start.end() :]
