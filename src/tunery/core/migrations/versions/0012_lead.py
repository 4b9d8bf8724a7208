"""A place for one change to the schema. These are joined into one migration before release."""

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    pass
