"""The input and the report of the workload that tries a model before it is added. See `catalog.trial`."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from tunery.schemas.base import Input
from tunery.schemas.models import Precision, ProfileName

RUN_SECONDS = 600  # the longest that a trial may run
# The whole report must fit in the 4 kB that Kubernetes keeps of a pod's termination message.
MAX_REASON_CHARACTERS = 400


class ModelTrial(Input):
    """The model to try, and how it would be run."""

    folder: Path = Field(description="Holds the model's configuration and tokenizer. Its weights are not read.")
    chat_template: str | None
    context_length: int
    hardware_profile: ProfileName
    precision: Precision
    vllm_command: str | None = Field(
        description="Set if vLLM would serve the model's adapters, or sample for its jobs."
    )
    embedded_serves: bool = Field(description="Whether the embedded engine would serve the model's adapters.")


class TrialReport(Input):
    outcome: Literal["passed", "failed", "inconclusive"] = Field(
        description="A trial is inconclusive if it stopped for a reason that says nothing about the model."
    )
    reason: str = ""
    trained_layers: list[str] = Field([], description="The kinds of layer, as in `model.layers.*.mlp.up_proj`.")
    warnings: list[str] = Field([], description="What a trial that passed could not prove.")
