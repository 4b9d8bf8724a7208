"""Runs an answer as a query on a throwaway database, and compares its rows with the reference query's."""

import re
import sqlite3
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Any

# Counted in steps and not in seconds, so that a score does not depend on how busy the machine is.
MAX_THOUSAND_STEPS = 20_000
MAX_VALUE_BYTES = 1_000_000
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)


def grade(sample: str, item: dict[str, Any]) -> float | None:
    """None if the reference returns no rows, since any query that finds nothing would then be right."""
    whole, thinned = _prepare(item["setup"], item["reference"])
    if not whole.expected:
        return None
    return float(whole.agrees(sample) and thinned.agrees(sample))


class _Database:
    """`thin` removes every other row, which a query that has only guessed the result does not notice."""

    def __init__(self, setup: str, reference: str, thin: bool) -> None:
        database = self._database = sqlite3.connect(":memory:", cached_statements=0)
        database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        database.executescript(setup)
        self.expected = _rows(database.execute(reference).fetchall())
        if thin:
            self._thin(reference)
        ordered = re.search(r"\border\s+by\b", _outermost(reference), re.I)
        self._cuts = self._fixed_places(reference) if ordered and self.expected else set()
        database.execute("PRAGMA query_only = ON")

    def _fixed_places(self, reference: str) -> set[int]:
        """Rows that tie may come in any order. Breaking ties both ways shows which those are."""
        if not re.search(r"\blimit\b", _outermost(reference), re.I):
            with suppress(sqlite3.Error):
                body = reference.strip().rstrip(";")
                breaks = ("".join(f", {n + 1} {way}" for n in range(len(self.expected[0]))) for way in ("ASC", "DESC"))
                up, down = (_rows(self._database.execute(f"{body}\n{each}").fetchall()) for each in breaks)
                return _agreements(up, down)
        return set(range(len(self.expected)))

    def _thin(self, reference: str) -> None:
        """Of the odd and the even rows, it removes those whose loss changes the result."""
        database, before = self._database, self.expected
        tables = [
            name.replace('"', '""')
            for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        ]
        for parity in (0, 1):
            database.rollback()
            for name in tables:
                with suppress(sqlite3.Error):
                    database.execute(f'DELETE FROM "{name}" WHERE rowid % 2 = {parity}')
            if (expected := _rows(database.execute(reference).fetchall())) != before:
                break
        self.expected = expected
        database.commit()

    def agrees(self, query: str) -> bool:
        budget = iter(range(MAX_THOUSAND_STEPS))
        self._database.set_authorizer(
            lambda action, *_: sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY
        )
        self._database.set_progress_handler(lambda: next(budget, None) is None, 1000)
        try:
            found = _rows(self._database.execute(query).fetchmany(len(self.expected) + 1))
        except (sqlite3.Error, ValueError, MemoryError):
            return False
        return Counter(found) == Counter(self.expected) and self._cuts <= _agreements(found, self.expected)


@lru_cache(maxsize=1)
def _prepare(setup: str, reference: str) -> tuple[_Database, _Database]:
    return _Database(setup, reference, thin=False), _Database(setup, reference, thin=True)


def _agreements(first: list[tuple[object, ...]], second: list[tuple[object, ...]]) -> set[int]:
    """The places up to which both hold the same rows."""
    balance, places = 0, set()
    for place, (one, other) in enumerate(zip(first, second, strict=False)):
        if not (balance := balance + hash(one) - hash(other)):
            places.add(place)
    return places


def _rows(rows: list[tuple[object, ...]]) -> list[tuple[object, ...]]:
    """Sums in another order differ in their last digits."""
    return [tuple(round(cell, 6) if isinstance(cell, float) else cell for cell in row) for row in rows]


def _outermost(query: str) -> str:
    """Without strings and brackets, where an ORDER BY does not order the result."""
    query = re.sub(r"'[^']*'", "", query)
    while (shorter := re.sub(r"\([^()]*\)", " ", query)) != query:
        query = shorter
    return query
