"""The compute seam: start, observe and stop a workload."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from tunery.schemas.models import HardwareProfile


@dataclass(frozen=True)
class Workload:
    name: str
    arguments: Sequence[str]  # to the Python interpreter
    environment: Mapping[str, str]
    hardware: HardwareProfile


@dataclass(frozen=True)
class Observation:
    """`absent` means never started, or stopped by us. `exited` means that it ended by itself or was killed."""

    state: Literal["absent", "running", "exited"]
    detail: str = ""


class Compute(Protocol):
    def refusal(self, hardware: HardwareProfile) -> str | None:
        """Why a workload with this profile could never run here, if it could not."""

    def start(self, workload: Workload) -> str:
        """Start it, unless one of that name exists, and return the host at which it can be reached."""

    def observe(self, name: str) -> Observation: ...

    def stop(self, name: str) -> None:
        """End it and all that it started, and remove its traces. Stopping what is absent is no error."""

    def close(self) -> None:
        """The server is shutting down."""
