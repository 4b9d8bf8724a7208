"""The operator's view of the catalog of base models, and its request to add a model."""

from pydantic import ConfigDict, Field

from tunery.schemas.base import Input, Name
from tunery.schemas.job_options import option
from tunery.schemas.models import MAX_CONTEXT, BaseModelName, CatalogEntry, Precision, ProfileName, Rate

NO_SERVING_WEIGHTS = "none"


class PriceChanges(Input):
    """Rates that replace the hardware profile's defaults."""

    input_tokens: Rate | None = None
    output_tokens: Rate | None = None
    training_seconds: Rate | None = None
    dedicated_seconds: Rate | None = None


class BaseModelRequest(Input):
    """A base model to add. A field that is left out is read from the model's files or from the hardware profile."""

    source: Name = Field(description="A Hugging Face id, the absolute path of a folder, or `s3://bucket/prefix`.")
    id: BaseModelName | None = Field(
        None, description="The model's name in the catalog. Required unless `source` is a Hugging Face id."
    )
    revision: Name | None = Field(
        None, description="The branch, tag or commit to use, if `source` is a Hugging Face id."
    )
    serving_weights: Name | None = Field(
        None,
        description="A quantised copy of the model for vLLM to serve, named in the same way as `source`. "
        f"`{NO_SERVING_WEIGHTS}` drops those of the entry that is replaced.",
    )
    serving_revision: Name | None = Field(None, description="Like `revision`, for `serving_weights`.")
    context_length: int | None = Field(None, ge=16, le=MAX_CONTEXT)
    hardware_profile: ProfileName | None = None
    learning_rate: float | None = Field(None, gt=0, le=1)
    prices: PriceChanges = PriceChanges()
    chat_template: str | None = Field(None, min_length=1, max_length=100_000)
    precision: Precision | None = None
    placement: Name | None = Field(
        None, description="On a cluster, the placement that chooses the model's nodes and number of GPUs."
    )
    tenant: Name | None = Field(None, description="The id or name of the only tenant that may see the model.")
    replace: bool = Field(
        False,
        description="Whether to replace a model that already has this id. Existing adapters keep the earlier model.",
    )
    skip_trial: bool = Field(
        False, description="Whether to add the model without first training and serving a small random copy of it."
    )


class ListedEntry(CatalogEntry):
    """A base model as the operator sees it. `tenant_id` is set if the model is private to one tenant."""

    model_config = ConfigDict(extra="allow")

    tenant_id: str | None = None
    status: str = Field("active", description="active, replaced or retired.")
    warnings: list[str] = option(
        [],
        example=["acme/support was added without a trial."],
        description="Only in the reply to adding a model: that its family is not listed, and what went unproved.",
    )
