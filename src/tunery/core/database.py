"""The database seam: short transactions, and migrations."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection, event
from sqlalchemy.dialects import sqlite
from sqlmodel import Session, SQLModel, create_engine

from tunery.core.errors import StartupError


class Database:
    def __init__(self, url: str) -> None:
        self.engine = create_engine(url, connect_args={"timeout": 30}, pool_size=16, max_overflow=-1)
        event.listen(self.engine, "connect", _configure)
        event.listen(self.engine, "begin", _begin)
        self._writing_engine = self.engine.execution_options(writes=True)
        # SQLite's own wait for the write lock is a sleep with back-off; this one wakes at once.
        self._write_lock = threading.Lock()

    @contextmanager
    def read(self) -> Iterator[Session]:
        with Session(self.engine) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """One transaction, committed on leaving. Do no network or process work inside it."""
        with self._write_lock, Session(self._writing_engine, expire_on_commit=False) as session, session.begin():
            yield session

    def migrate(self) -> None:
        with self._writing_engine.begin() as connection:
            try:
                command.upgrade(alembic_config(connection), "head")
            except CommandError as error:
                raise StartupError(f"The database comes from a newer version of Tunery ({error}).") from None

    def close(self) -> None:
        self.engine.dispose()


def alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    return config


def upsert(table: type[SQLModel]) -> sqlite.Insert:
    """An INSERT that can take an ON CONFLICT clause."""
    return sqlite.insert(table)


def _configure(connection: Any, _: object) -> None:
    connection.isolation_level = None  # the driver would otherwise begin transactions late, or not at all
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin(connection: Connection) -> None:
    # A writer takes the lock before it reads, so that what it read still holds when it writes.
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")
