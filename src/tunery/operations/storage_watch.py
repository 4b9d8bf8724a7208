"""Watches whether the server can write charges and has room on its disk, whether or not any request arrives."""

import logging
import time
from dataclasses import dataclass

from tunery.billing import ledger
from tunery.core.platform import Platform

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 1.0


@dataclass
class StorageWatch:
    """Keeps `db.write_fault` and `disk.is_low` true, logs each change, and looks after the database's reserve file."""

    platform: Platform
    _fault: str | None = None
    _was_low: bool = False
    _was_full: bool = False

    def look(self) -> float:
        """Take one look, and return the seconds until the next."""
        db = self.platform.db
        room = self.platform.disk.look()
        if self.platform.disk.is_low and not self._was_low:
            log.warning("The disk is low on room, so uploads and checkpoints are refused: %s.", room)
        if self._was_low and not self.platform.disk.is_low:
            log.warning("The disk has room again.")
        self._was_low = self.platform.disk.is_low
        self._tend_reserve()
        db.report_fault("watch", ledger.find_fault(db))
        fault = db.write_fault
        if fault:
            db.failed_at = time.time()
        if fault and fault != self._fault:
            log.error("Charges cannot be written, so inference is refused: %s.", fault)
        if self._fault and not fault:
            log.warning("Charges can be written again.")
        self._fault = fault
        return INTERVAL_SECONDS

    def _tend_reserve(self) -> None:
        """Give up one slice when the disk fills, for the charges that are owed. The other slices are for deletions."""
        db = self.platform.db
        if not db.reserve:
            return
        is_full = db.disk_is_full()
        if is_full and not self._was_full:
            db.reserve.release()
        if not is_full:
            db.reserve.refill()
        self._was_full = is_full
