import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlmodel import SQLModel

from tunery.api.app import open_platform
from tunery.core.errors import StartupError


def test_the_migrations_build_the_tables_that_the_code_declares(platform):
    with platform.db.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), SQLModel.metadata) == []


def test_commits_are_durable(platform):
    with platform.db.engine.connect() as connection:
        pragmas = [connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in ("journal_mode", "synchronous")]
    assert pragmas == ["wal", 2]


def test_a_database_from_a_newer_version_is_refused(platform):
    with platform.db.write() as session:
        session.connection().exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StartupError, match="newer version"):
        platform.db.migrate()


def test_two_servers_cannot_share_a_data_folder(platform):
    with pytest.raises(StartupError, match="Another server"), open_platform(platform.settings, ""):
        pass
