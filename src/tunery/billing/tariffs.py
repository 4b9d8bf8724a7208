"""Finds the rates that apply to a model, or to storage, at any moment.

A tariff is a schedule of rates. It starts from the default rates, which for a model are the catalog's, and applies each
entry of the operator's price book (see `prices.py`) from the time that the entry takes effect.
"""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sqlmodel import Session, col, select

from tunery.billing.tables import PriceRow
from tunery.schemas.models import CatalogEntry

# The default rate for `storage_mb_hours`. It comes to ten cents per gigabyte-month.
STORAGE_RATE = 137_000


@dataclass(frozen=True)
class Tariff:
    """Rates by meter, over time: the `initial` rates, and each change with the time that it takes effect."""

    initial: Mapping[str, int]
    changes: tuple[tuple[float, Mapping[str, int]], ...] = ()  # in order of precedence, lowest first

    def at(self, moment: float) -> dict[str, int]:
        """Return each meter's rate at a Unix time."""
        rates = dict(self.initial)
        for effective_at, changed in self.changes:
            if effective_at <= moment:
                rates |= {meter: rate for meter, rate in changed.items() if meter in rates}
        return rates

    def change_times(self, after: float, before: float = math.inf) -> list[float]:
        """Return the times between `after` and `before` at which a change takes effect, in order."""
        return sorted({at for at, _ in self.changes if after < at < before})

    def split_by_rate(self, meter: str, first: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Split the time that a workload has just run wherever a change of rates took effect.

        `first` and `end` count the workload's own running seconds, and `end` is now. Each part is yielded as its first
        second, its length in seconds and its rate.
        """
        now = time.time()
        start_times = [now - (end - first), *self.change_times(now - (end - first), now)]
        first_seconds = [end - round(now - start_time) for start_time in start_times]
        for start_time, part_first, part_end in zip(start_times, first_seconds, [*first_seconds[1:], end], strict=True):
            yield part_first, part_end - part_first, self.at(start_time)[meter]


def for_model(session: Session, entry: CatalogEntry) -> Tariff:
    return _tariff(session, entry.prices.model_dump(), entry.id, entry.hardware_profile)


def for_storage(session: Session) -> Tariff:
    return _tariff(session, {"storage_mb_hours": STORAGE_RATE}, None, None)


def _tariff(session: Session, initial: Mapping[str, int], model: str | None, profile: str | None) -> Tariff:
    """Build a tariff from the price book, which is read once per database session.

    An entry that names a model overrides one that names a hardware profile, which overrides one that names neither.
    """
    if "price_book" not in session.info:
        in_order = select(PriceRow).order_by(col(PriceRow.effective_at), col(PriceRow.created_at))
        session.info["price_book"] = session.exec(in_order).all()
    rows = [
        row
        for row in session.info["price_book"]
        if row.model in (None, model) and row.hardware_profile in (None, profile)
    ]
    rows.sort(key=lambda row: (bool(row.model), bool(row.hardware_profile)))
    return Tariff(initial, tuple((row.effective_at, row.rates) for row in rows))
