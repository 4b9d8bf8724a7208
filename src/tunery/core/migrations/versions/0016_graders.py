"""A place for one change to the schema. These are joined into one migration before release."""

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    pass
