"""Adding to the catalog, and the catalog as its operator sees it."""

from typing import Literal

from pydantic import ConfigDict, Field

from tunery.schemas.base import Input, Name
from tunery.schemas.models import MAX_CONTEXT, BaseModelName, CatalogEntry, Precision, Rate


class PriceChanges(Input):
    """Rates that replace the hardware profile's defaults."""

    input_tokens: Rate | None = None
    output_tokens: Rate | None = None
    training_seconds: Rate | None = None
    dedicated_seconds: Rate | None = None


class BaseModelRequest(Input):
    """What is left out is read from the model's files, or follows from the hardware profile."""

    source: Name = Field(description="A Hugging Face id, the absolute path of a folder, or `s3://bucket/prefix`.")
    id: BaseModelName | None = Field(None, description="Needed unless the source is a Hugging Face id.")
    revision: Name | None = Field(None, description="A branch, tag or commit of a Hugging Face id.")
    context_length: int | None = Field(None, ge=16, le=MAX_CONTEXT)
    hardware_profile: Literal["cpu", "gpu"] | None = None
    learning_rate: float | None = Field(None, gt=0, le=1)
    prices: PriceChanges = PriceChanges()
    chat_template: str | None = Field(None, min_length=1, max_length=100_000)
    precision: Precision | None = None
    placement: Name | None = Field(None, description="On a cluster: which nodes, and how many GPUs.")
    tenant: Name | None = Field(None, description="The id or name of the only tenant that may see it.")
    replace: bool = Field(False, description="Give an id that is taken to this model. Adapters keep the earlier one.")


class ListedEntry(CatalogEntry):
    model_config = ConfigDict(extra="allow")

    tenant_id: str | None = None
    status: str = Field("active", description="active, replaced or retired.")
