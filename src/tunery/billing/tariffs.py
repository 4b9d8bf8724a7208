"""What something costs at each moment: the price book, laid over the rates that it starts with."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sqlmodel import Session, col, select

from tunery.billing.tables import PriceRow
from tunery.schemas.models import CatalogEntry

# Ten cents for a gigabyte and a month.
STORAGE_RATE = 137_000


@dataclass(frozen=True)
class Tariff:
    initial: Mapping[str, int]
    changes: tuple[tuple[float, Mapping[str, int]], ...] = ()  # a later one overrides an earlier one

    def at(self, moment: float) -> dict[str, int]:
        rates = dict(self.initial)
        for effective_at, changed in self.changes:
            if effective_at <= moment:
                rates |= {meter: rate for meter, rate in changed.items() if meter in rates}
        return rates

    def moments(self, after: float, before: float = math.inf) -> list[float]:
        return sorted({at for at, _ in self.changes if after < at < before})

    def last_seconds(self, meter: str, first: int, end: int) -> Iterator[tuple[int, int, int]]:
        """For a workload's seconds from `first` to `end`, which have just passed: each run's first, length and rate."""
        now = time.time()
        starts = [now - (end - first), *self.moments(now - (end - first), now)]
        marks = [end - round(now - start) for start in starts]
        for start, mark, following in zip(starts, marks, [*marks[1:], end], strict=True):
            yield mark, following - mark, self.at(start)[meter]


def for_model(session: Session, entry: CatalogEntry) -> Tariff:
    return _tariff(session, entry.prices.model_dump(), entry.id, entry.hardware_profile)


def for_storage(session: Session) -> Tariff:
    return _tariff(session, {"storage_mb_hours": STORAGE_RATE}, None, None)


def _tariff(session: Session, initial: Mapping[str, int], model: str | None, profile: str | None) -> Tariff:
    """An entry that names a model outranks one that names a profile, which outranks one for all."""
    if "price_book" not in session.info:
        in_order = select(PriceRow).order_by(col(PriceRow.effective_at), col(PriceRow.created_at))
        session.info["price_book"] = session.exec(in_order).all()
    rows = [r for r in session.info["price_book"] if r.model in (None, model) and r.hardware_profile in (None, profile)]
    rows.sort(key=lambda row: (bool(row.model), bool(row.hardware_profile)))
    return Tariff(initial, tuple((row.effective_at, row.rates) for row in rows))
