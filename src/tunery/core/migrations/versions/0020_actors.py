"""Who started each job, and who made each version of an alias."""

import sqlalchemy as sa
from alembic import op

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("created_by", sa.JSON(), nullable=True))
    op.add_column("aliases", sa.Column("changed_by", sa.JSON(), nullable=True))
    op.add_column("promotions", sa.Column("via", sa.String(), nullable=True))
