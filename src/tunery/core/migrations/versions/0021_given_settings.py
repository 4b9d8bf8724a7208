"""The settings that a job's request gave. The column is null for a job that an earlier release created."""

import sqlalchemy as sa
from alembic import op

revision = "0021"
down_revision = "0020"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("given", sa.JSON(), nullable=True))
