"""Who started a job, or changed an alias."""

from pydantic import Field

from tunery.schemas.base import Output


class Actor(Output):
    """The API key behind an action, as it was at the time. `str(actor)` names it in a few words."""

    key_id: str = Field(description='The id of the key, or "operator" if the operator acted for the tenant.')
    key_name: str | None = Field(description="Null for the operator.")
    key_ends_with: str | None = Field(description="The key's last four characters, which tell namesakes apart.")
    via: str | None = Field(
        None,
        description="schedule or promotion, if one that this key had set up took the action. rollback, for a rollback.",
    )

    def __str__(self) -> str:
        who = f"the key “{self.key_name}” (…{self.key_ends_with})" if self.key_name else "the operator"
        return f"{who}, by a {self.via}" if self.via else who
