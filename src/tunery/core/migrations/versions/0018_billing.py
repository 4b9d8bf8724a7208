"""A place for one change to the schema. These are joined into one migration before release."""

revision = "0018"
down_revision = "0017"


def upgrade() -> None:
    pass
