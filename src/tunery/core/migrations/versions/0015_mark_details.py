"""What a grader saw of a marked rollout, besides its answer."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.add_column("marks", sa.Column("details", sa.JSON(), nullable=True))
