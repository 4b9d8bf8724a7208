"""The `sql` grader. It runs an answer on a throwaway database, and compares its rows with the reference query's."""

import re
import sqlite3
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Any

# A query is limited in SQLite's steps and not in seconds, so that a score does not depend on how busy the machine is.
MAX_THOUSAND_STEPS = 20_000
MAX_VALUE_BYTES = 1_000_000
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_Rows = list[tuple[object, ...]]


def grade(sample: str, item: dict[str, Any]) -> float | None:
    """Score 1 if the query gives the reference's rows, both on the whole database and with half its rows removed.

    Return None if the reference gives no rows, since any query that finds nothing would then be right.
    """
    whole, thinned = _prepare(item["setup"], item["reference"])
    if not whole.expected:
        return None
    return float(whole.agrees(sample) and thinned.agrees(sample))


class _Database:
    """An in-memory database, and the rows that the reference query gives on it.

    `thin` removes every other row of each table. That catches a query that only spells out the expected result.
    """

    def __init__(self, setup: str, reference: str, thin: bool) -> None:
        database = self._database = sqlite3.connect(":memory:", cached_statements=0)
        database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        database.executescript(setup)
        self.expected = self._query(reference)
        if thin:
            self._thin(reference)
        ordered = re.search(r"\border\s+by\b", _outermost(reference), re.I)
        self._ordered_at = self._ordered_positions(reference) if ordered and self.expected else set()
        database.execute("PRAGMA query_only = ON")

    def _ordered_positions(self, reference: str) -> set[int]:
        """Return the positions in the result after which the reference's ORDER BY fixes which rows have appeared.

        Rows that tie may come in any order. Breaking ties first one way and then the other shows which rows tie.
        """
        if not re.search(r"\blimit\b", _outermost(reference), re.I):
            with suppress(sqlite3.Error):
                body = reference.strip().rstrip(";")
                results = []
                for direction in "ASC", "DESC":
                    tie_break = "".join(f", {column + 1} {direction}" for column in range(len(self.expected[0])))
                    results.append(self._query(f"{body}\n{tie_break}"))
                return _agreements(*results)
        return set(range(len(self.expected)))

    def _query(self, query: str) -> _Rows:
        return _rounded(self._database.execute(query).fetchall())

    def _thin(self, reference: str) -> None:
        """Delete the even rows of every table, or the odd rows if losing the even ones leaves the result unchanged."""
        database = self._database
        tables = [
            name.replace('"', '""')
            for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        ]
        for parity in (0, 1):
            database.rollback()
            for name in tables:
                with suppress(sqlite3.Error):
                    database.execute(f'DELETE FROM "{name}" WHERE rowid % 2 = {parity}')
            expected = self._query(reference)
            if expected != self.expected:
                break
        self.expected = expected
        database.commit()

    def agrees(self, query: str) -> bool:
        """Say whether the query gives the expected rows, in an allowed order. It may only read."""
        budget = iter(range(MAX_THOUSAND_STEPS))
        self._database.set_authorizer(
            lambda action, *_: sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY
        )
        self._database.set_progress_handler(lambda: next(budget, None) is None, 1000)
        try:
            rows = _rounded(self._database.execute(query).fetchmany(len(self.expected) + 1))
        except (sqlite3.Error, ValueError, MemoryError):
            return False
        return Counter(rows) == Counter(self.expected) and self._ordered_at <= _agreements(rows, self.expected)


@lru_cache(maxsize=1)
def _prepare(setup: str, reference: str) -> tuple[_Database, _Database]:
    return _Database(setup, reference, thin=False), _Database(setup, reference, thin=True)


def _agreements(first: _Rows, second: _Rows) -> set[int]:
    """Return the positions up to which both results hold the same rows, in whatever order."""
    # How many more times each row has come in the first result than in the second. Rows that are even are left out.
    balance: dict[tuple[object, ...], int] = {}
    positions = set()
    for position, (first_row, second_row) in enumerate(zip(first, second, strict=False)):
        for row, change in ((first_row, 1), (second_row, -1)):
            if count := balance.pop(row, 0) + change:
                balance[row] = count
        if not balance:
            positions.add(position)
    return positions


def _rounded(rows: _Rows) -> _Rows:
    """Round the floats, because sums that are taken in another order differ in their last digits."""
    return [tuple(round(cell, 6) if isinstance(cell, float) else cell for cell in row) for row in rows]


def _outermost(query: str) -> str:
    """Return the query without its strings and brackets, inside which an ORDER BY does not order the result."""
    query = re.sub(r"'[^']*'", "", query)
    while (shorter := re.sub(r"\([^()]*\)", " ", query)) != query:
        query = shorter
    return query
