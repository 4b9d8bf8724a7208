"""A place for one change to the schema. These are joined into one migration before release."""

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    pass
