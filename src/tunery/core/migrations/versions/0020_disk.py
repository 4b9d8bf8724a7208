"""A place for one change to the schema. These are joined into one migration before release."""

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    pass
