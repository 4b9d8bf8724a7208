"""The ledger's archives, and the batches that are left to a one-off invoice."""

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    op.add_column("batches", sa.Column("invoiced_at", sa.Float(), nullable=True))
    op.create_table(
        "ledger_archives",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("next_run_at", sa.Float(), nullable=True),
        sa.Column("lease_token", sa.String(), nullable=True),
        sa.Column("lease_expires_at", sa.Float(), nullable=True),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("done_through", sa.String(), nullable=False),
        sa.Column("waiting_for", sa.JSON(), nullable=False),
        sa.Column("charges", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_ledger_archives")),
    )
    op.create_index(op.f("ix_ledger_archives_next_run_at"), "ledger_archives", ["next_run_at"])
    op.create_table(
        "ledger_parts",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("month", sa.String(), nullable=False),
        sa.Column("first_at", sa.Float(), nullable=False),
        sa.Column("last_at", sa.Float(), nullable=False),
        sa.ForeignKeyConstraint(["tenant_id"], ["tenants.id"], name=op.f("fk_ledger_parts_tenant_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_ledger_parts")),
    )
    op.create_index(op.f("ix_ledger_parts_tenant_id_last_at"), "ledger_parts", ["tenant_id", "last_at"])
