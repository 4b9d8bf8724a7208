"""A job's options. Servers of the previous release do not know the column, so it has a default in the database."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("options", sa.JSON(), nullable=False, server_default="{}"))
