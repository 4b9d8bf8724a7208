"""The GPUs of a training pool's replica, and their layout."""

import sqlalchemy as sa
from alembic import op

revision = "0026"
down_revision = "0025"


def upgrade() -> None:
    op.add_column("attempts", sa.Column("gpus", sa.JSON(), nullable=True))
    op.add_column("attempts", sa.Column("layout", sa.JSON(), nullable=True))
