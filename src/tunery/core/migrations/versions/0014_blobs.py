"""A place for one change to the schema. These are joined into one migration before release."""

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    pass
