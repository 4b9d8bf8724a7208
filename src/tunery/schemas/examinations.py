"""What `tunery doctor` asks of the workload that it runs on a placement, and what that reports."""

from typing import Literal

from pydantic import Field

from tunery.schemas.base import Input
from tunery.schemas.cards import Card

# Kubernetes keeps 4 kB of a pod's last words, and a report must fit in them.
MAX_DETAIL_CHARACTERS = 500


class Examination(Input):
    hardware_profile: Literal["cpu", "gpu"]
    engine: Literal["embedded", "vllm"] | None = Field(description="The one to start, if the placement serves.")
    trains: bool
    vllm_command: str
    allow_unconfined_graders: bool
    api_url: str | None = Field(description="Where workloads reach the API, if a server is sure to be running.")


class Finding(Input):
    name: str
    passed: bool
    detail: str


class Report(Input):
    findings: list[Finding]
    card: Card | None
