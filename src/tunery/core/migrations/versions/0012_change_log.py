"""The change log with the triggers that write it, and the buckets of shared rate limits."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

# Each table that the change log watches, what is watched, and the SQL for the topic of a changed row.
WATCHED = [
    ("tenants", ("UPDATE",), "{row}.id"),
    ("api_keys", ("UPDATE", "DELETE"), "{row}.id"),
    ("aliases", ("INSERT", "UPDATE", "DELETE"), "'models/' || {row}.tenant_id"),
    ("adapters", ("UPDATE", "DELETE"), "'models/' || {row}.tenant_id"),
    ("base_models", ("INSERT", "UPDATE", "DELETE"), "'catalog'"),
    ("prices", ("INSERT", "UPDATE", "DELETE"), "'catalog'"),
]
LOG_CHANGE = """
    INSERT INTO changes (number, topic) SELECT coalesce(max(number), 0) + 1, {topic} FROM changes;
    DELETE FROM changes WHERE number <= (SELECT max(number) FROM changes) - 10000;
"""
WRITERS_LOCK = 0x54554E45  # the advisory lock that writers take turns under, which keeps the log in order


def upgrade() -> None:
    op.create_table(
        "rate_buckets",
        sa.Column("name", sa.String(), primary_key=True),
        sa.Column("full_at", sa.Float(), nullable=False),
    )
    op.create_table(
        "changes",
        sa.Column("number", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("topic", sa.String(), nullable=False),
    )
    _create_triggers()


def _create_triggers() -> None:
    for table, events, topic in WATCHED:
        for event in events:
            name = f"log_{event.lower()}_of_{table}"
            body = LOG_CHANGE.format(topic=topic.format(row="NEW" if event == "INSERT" else "OLD"))
            trigger = f"CREATE TRIGGER {name} AFTER {event} ON {table} FOR EACH ROW"
            if op.get_bind().dialect.name == "sqlite":
                op.execute(f"{trigger} BEGIN {body} END")
            else:
                op.execute(
                    f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
                    f"PERFORM pg_advisory_xact_lock({WRITERS_LOCK}); {body} RETURN NULL; END $$"
                )
                op.execute(f"{trigger} EXECUTE FUNCTION {name}()")
