"""Pending and evicted workloads, deleted tenants, and the audit log."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "audit_log",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("created_at", sa.Float(), nullable=False),
        sa.Column("method", sa.String(), nullable=False),
        sa.Column("path", sa.String(), nullable=False),
        sa.Column("acting_for", sa.String(), nullable=True),
        sa.Column("address", sa.String(), nullable=True),
        sa.Column("body", sa.String(), nullable=True),
        sa.Column("status", sa.Integer(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_audit_log")),
    )
    with op.batch_alter_table("audit_log") as batch_op:
        batch_op.create_index(batch_op.f("ix_audit_log_created_at"), ["created_at"], unique=False)

    with op.batch_alter_table("attempts") as batch_op:
        batch_op.add_column(sa.Column("pending_at", sa.Float(), nullable=True))
        batch_op.add_column(sa.Column("waiting_for", sa.String(), nullable=True))
        batch_op.add_column(sa.Column("waiting_since", sa.Float(), nullable=True))
        batch_op.add_column(sa.Column("evicted_at", sa.Float(), nullable=True))
        batch_op.create_index(batch_op.f("ix_attempts_ended_at_kind"), ["ended_at", "kind"], unique=False)

    with op.batch_alter_table("tenants") as batch_op:
        batch_op.add_column(sa.Column("deleted_at", sa.Float(), nullable=True))
        batch_op.add_column(sa.Column("purged_at", sa.Float(), nullable=True))
        batch_op.create_index(batch_op.f("ix_tenants_deleted_at"), ["deleted_at"], unique=False)
