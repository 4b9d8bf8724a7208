"""Runs an answer as a query on a throwaway database, and compares its rows with the reference query's."""

import re
import sqlite3
from collections import Counter
from functools import lru_cache
from typing import Any

# Counted in steps and not in seconds, so that a score does not depend on how busy the machine is.
MAX_THOUSAND_STEPS = 20_000
MAX_VALUE_BYTES = 1_000_000
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)


def grade(sample: str, item: dict[str, Any]) -> float | None:
    """None if the reference returns no rows, since any query that finds nothing would then be right."""
    database, expected = _prepare(item["setup"], item["reference"])
    if not expected:
        return None
    tables, budget = set(), iter(range(MAX_THOUSAND_STEPS))

    def authorize(action: int, table: str | None, *_: object) -> int:
        if action == sqlite3.SQLITE_READ:
            tables.add(table)
        return sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY

    database.set_authorizer(authorize)
    database.set_progress_handler(lambda: next(budget, None) is None, 1000)
    try:
        found = _rows(database.execute(sample).fetchmany(len(expected) + 1))
    except (sqlite3.Error, ValueError, MemoryError):
        return 0.0
    ordered = re.search(r"\border\s+by\b", _outermost(item["reference"]), re.I)
    # A query that reads no table has only guessed the result.
    return float(bool(tables) and (found == expected if ordered else Counter(found) == Counter(expected)))


@lru_cache(maxsize=1)
def _prepare(setup: str, reference: str) -> tuple[sqlite3.Connection, list[tuple[object, ...]]]:
    database = sqlite3.connect(":memory:", cached_statements=0)
    database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    database.executescript(setup)
    database.execute("PRAGMA query_only = ON")
    return database, _rows(database.execute(reference).fetchall())


def _rows(rows: list[tuple[object, ...]]) -> list[tuple[object, ...]]:
    """Sums in another order differ in their last digits."""
    return [tuple(round(cell, 6) if isinstance(cell, float) else cell for cell in row) for row in rows]


def _outermost(query: str) -> str:
    """Without strings and brackets, where an ORDER BY does not order the result."""
    query = re.sub(r"'[^']*'", "", query)
    while (shorter := re.sub(r"\([^()]*\)", " ", query)) != query:
        query = shorter
    return query
