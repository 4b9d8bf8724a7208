"""The input and the report of the test workload that `tunery doctor` runs. See `operations.doctor_workloads`."""

from typing import Literal

from pydantic import Field

from tunery.schemas.base import Input
from tunery.schemas.cards import Card
from tunery.schemas.models import ProfileName

# The whole report must fit in the 4 kB that Kubernetes keeps of a pod's termination message.
MAX_DETAIL_CHARACTERS = 500


class Examination(Input):
    """What the test workload is to try."""

    hardware_profile: ProfileName
    engine: Literal["embedded", "vllm"] | None = Field(
        description="The inference engine to start, if the placement needs one."
    )
    trains: bool
    vllm_command: str
    allow_unconfined_graders: bool
    api_url: str | None = Field(
        description="The address at which workloads reach the API. Null unless a server is sure to be running."
    )


class Finding(Input):
    """The result of one of the test workload's checks."""

    name: str
    passed: bool
    detail: str


class Report(Input):
    findings: list[Finding]
    card: Card | None
