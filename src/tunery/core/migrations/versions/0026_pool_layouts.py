"""The GPUs of a training pool's replica, their layout, and what billing needs for them and for work done ahead."""

import sqlalchemy as sa
from alembic import op

revision = "0026"
down_revision = "0025"


def upgrade() -> None:
    op.add_column("attempts", sa.Column("gpus", sa.JSON(), nullable=True))
    op.add_column("attempts", sa.Column("layout", sa.JSON(), nullable=True))
    op.add_column("attempts", sa.Column("billed_gpus", sa.Integer(), nullable=False, server_default="1"))
    op.add_column("jobs", sa.Column("gpus", sa.Integer(), nullable=True))
    op.add_column("events", sa.Column("share_seconds", sa.Float(), nullable=True))
    op.add_column("ledger", sa.Column("step", sa.Integer(), nullable=True))
