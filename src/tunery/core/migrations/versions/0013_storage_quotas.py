"""Storage quotas, and the totals that they are checked against.

The totals start from what is stored. A tenant that uses more than half of the default quota gets twice what it uses.
"""

import time
from collections import Counter

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

DEFAULT_QUOTA_BYTES = 50 * 10**9
QUOTA_BYTES_PER_OBJECT = 10**6


def upgrade() -> None:
    op.add_column(
        "tenants",
        sa.Column("storage_quota_bytes", sa.BigInteger(), nullable=False, server_default=str(DEFAULT_QUOTA_BYTES)),
    )
    op.add_column("tenants", sa.Column("storage_refusal", sa.String(), nullable=True))
    op.add_column("attempts", sa.Column("room_needed", sa.BigInteger(), nullable=True))
    _create_owned("record_sizes", sa.Column("kind", sa.String(), nullable=False))
    op.create_index("ix_record_sizes_tenant_id_kind_size", "record_sizes", ["tenant_id", "kind", "size"])
    _create_owned("storage_reservations", sa.Column("expires_at", sa.Float(), nullable=False))
    op.create_index("ix_storage_reservations_tenant_id", "storage_reservations", ["tenant_id"])
    op.create_table(
        "traffic_totals",
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("counted_until", sa.Float(), nullable=False),
        sa.ForeignKeyConstraint(["tenant_id"], ["tenants.id"], name="fk_traffic_totals_tenant_id"),
        sa.PrimaryKeyConstraint("tenant_id", name="pk_traffic_totals"),
    )
    op.create_index("ix_jobs_tenant_id_rollout_bytes", "jobs", ["tenant_id", "rollout_bytes"])
    _count_records()
    _raise_quotas()


def _create_owned(name: str, column: sa.Column[str] | sa.Column[float]) -> None:
    op.create_table(
        name,
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("deleted_at", sa.Float(), nullable=True),
        sa.Column("size", sa.BigInteger(), nullable=False),
        column,
        sa.ForeignKeyConstraint(["tenant_id"], ["tenants.id"], name=f"fk_{name}_tenant_id"),
        sa.PrimaryKeyConstraint("id", name=f"pk_{name}"),
    )


def _row_size(*columns: str) -> str:
    return " + ".join(["600", *(f"coalesce(length(CAST({column} AS TEXT)), 0)" for column in columns)])


def _parts_size(table: str, owner_column: str, *columns: str) -> str:
    return f"(SELECT coalesce(sum({_row_size(*columns)}), 0) FROM {table} WHERE {owner_column} = parent.id)"


def _count_records() -> None:
    sizes = {
        "jobs": [
            _row_size("grader", "evaluation_grader", "environment", "tasks"),
            _parts_size("events", "job_id", "message", "data"),
            _parts_size("marks", "job_id", "example"),
            _parts_size("former_graders", "job_id", "grader"),
            _parts_size("trainer_steps", "job_id"),
            _parts_size("trainer_step_contents", "job_id", "content"),
        ],
        "evaluations": [
            _row_size("settings"),
            _parts_size("evaluation_answers", "evaluation_id", "prompt", "outcomes"),
        ],
        "graders": [_row_size("grader")],
    }
    for table, terms in sizes.items():
        op.execute(
            f"INSERT INTO record_sizes (id, created_at, tenant_id, kind, size) "
            f"SELECT id, created_at, tenant_id, '{table}', {' + '.join(terms)} "
            f"FROM {table} AS parent WHERE deleted_at IS NULL"
        )
    until = time.time() - 60
    op.execute(
        f"INSERT INTO traffic_totals (tenant_id, size, counted_until) SELECT tenant_id, sum(size + 400), {until} "
        f"FROM completions WHERE deleted_at IS NULL AND created_at <= {until} GROUP BY tenant_id"
    )


def _raise_quotas() -> None:
    connection = op.get_bind()
    tables = ("files", "adapters", "deployments", "record_sizes")
    queries = [f"SELECT tenant_id, sum(size), count(*) FROM {table} WHERE deleted_at IS NULL" for table in tables]
    queries += [
        "SELECT tenant_id, sum(rollout_bytes), 0 FROM jobs",
        "SELECT tenant_id, sum(size), 0 FROM traffic_totals",
    ]
    sizes = Counter[str]()
    objects = Counter[str]()
    for query in queries:
        for tenant_id, size, count in connection.exec_driver_sql(f"{query} GROUP BY tenant_id"):
            sizes[tenant_id] += int(size)
            objects[tenant_id] += count
    for tenant_id, size in sizes.items():
        quota = 2 * max(size, objects[tenant_id] * QUOTA_BYTES_PER_OBJECT)
        if quota > DEFAULT_QUOTA_BYTES:
            update = sa.text("UPDATE tenants SET storage_quota_bytes = :quota WHERE id = :id")
            connection.execute(update, {"quota": quota, "id": tenant_id})
