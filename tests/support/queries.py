"""Counts what a piece of work asks of the database."""

from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import event
from sqlmodel import Session


@dataclass
class Asked:
    queries: int = 0
    rows: int = 0  # those that were loaded as objects


@contextmanager
def counting(db):
    asked = Asked()

    def count_query(*_):
        asked.queries += 1

    def count_row(*_):
        asked.rows += 1

    listeners = [(db.engine, "before_cursor_execute", count_query), (Session, "loaded_as_persistent", count_row)]
    for listener in listeners:
        event.listen(*listener)
    try:
        yield asked
    finally:
        for listener in listeners:
            event.remove(*listener)
