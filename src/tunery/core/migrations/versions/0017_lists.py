"""A place for one change to the schema. These are joined into one migration before release."""

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    pass
