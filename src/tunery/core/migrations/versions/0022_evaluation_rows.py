"""The fields of each row that an evaluation answers, and its outcomes in brief."""

import sqlalchemy as sa
from alembic import op

revision = "0022"
down_revision = "0021"


def upgrade() -> None:
    op.add_column("evaluation_answers", sa.Column("item", sa.JSON(), nullable=True))
    op.add_column("evaluation_answers", sa.Column("brief_outcomes", sa.JSON(), nullable=True))
