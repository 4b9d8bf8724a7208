"""A place for one change to the schema. These are joined into one migration before release."""

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    pass
