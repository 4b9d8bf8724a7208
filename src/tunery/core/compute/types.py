"""The compute seam: start, observe and stop a workload."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from tunery.schemas.models import HardwareProfile


@dataclass(frozen=True)
class Workload:
    name: str
    arguments: Sequence[str]  # to the Python interpreter
    environment: Mapping[str, str]
    hardware: HardwareProfile
    tenant_id: str | None = None  # None for a shared pool's replica
    role: Literal["training", "serving", "utility"] | None = None  # by default its kind's

    @property
    def kind(self) -> str:
        return self.name.partition("-")[0]


@dataclass(frozen=True)
class Observation:
    """How a workload stands.

    - `absent`: never started, or stopped by us
    - `pending`: not running yet, for the reason in `code` and `detail`
    - `stopping`: told to stop by someone else, and still running
    - `preempted`: stopped by someone else, through no fault of its own
    - `exited`: ended by itself, or killed. A `code` means that another try would end the same way
    """

    state: Literal["absent", "pending", "running", "stopping", "preempted", "exited"]
    detail: str = ""
    code: str | None = None
    host: str | None = None
    output: str = field(default="", compare=False)  # the end of what one that has exited wrote


class Compute(Protocol):
    workloads_download: bool  # whether a workload can fill the model cache itself

    def refusal(self, hardware: HardwareProfile) -> str | None:
        """Why a workload with this profile could never run here, if it could not."""

    def start(self, workload: Workload) -> str | None:
        """Start it, unless one of that name exists. Return its host, or None if an observation will give that."""

    def names(self) -> set[str]:
        """Those that have been started and not stopped."""

    def observe(self, name: str) -> Observation: ...

    def stop(self, name: str) -> None:
        """End it and all that it started, and remove its traces. Stopping what is absent is no error."""

    def close(self) -> None:
        """The server is shutting down."""
