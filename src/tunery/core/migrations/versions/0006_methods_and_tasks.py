"""Supervised jobs, and jobs of several tasks."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("method", sa.String(), nullable=False, server_default="reinforcement"))
    op.add_column("jobs", sa.Column("tasks", sa.JSON(), nullable=True))
    op.add_column("rollout_groups", sa.Column("task", sa.String(), nullable=True))
