"""The interface for starting, observing and stopping a workload, which is one process or pod."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from tunery.schemas.models import HardwareProfile
from tunery.schemas.pool_layouts import ONE_GPU, PoolGpus


@dataclass(frozen=True)
class Workload:
    """A Python command to run, and the hardware that it needs."""

    name: str  # starts with the kind and a hyphen, as in `train-...`
    arguments: Sequence[str]  # passed to the Python interpreter
    environment: Mapping[str, str]
    hardware: HardwareProfile
    tenant_id: str | None = None  # None for a shared pool's replica
    role: Literal["training", "serving", "utility"] | None = None  # None means the usual role for its kind
    as_runner: bool = False  # whether it is placed as a job's runner is, whatever its kind
    gpus: PoolGpus = ONE_GPU  # only a training pool's replica has more

    @property
    def kind(self) -> str:
        return self.name.partition("-")[0]


@dataclass(frozen=True)
class Observation:
    """The state that a workload was seen in.

    - `absent`: never started, or stopped by us
    - `pending`: not running yet, for the reason in `code` and `detail`
    - `stopping`: told to stop by someone else, and still running
    - `preempted`: stopped by someone else, through no fault of its own
    - `exited`: ended by itself, or killed. A `code` means that a retry would end the same way
    """

    state: Literal["absent", "pending", "running", "stopping", "preempted", "exited"]
    detail: str = ""
    code: str | None = None
    host: str | None = None
    output: str = field(default="", compare=False)  # the last output of a workload that has exited


class Compute(Protocol):
    workloads_download: bool  # whether a workload can fill the model cache itself

    def refusal(self, hardware: HardwareProfile) -> str | None:
        """Return the reason that a workload with this profile can never run here, or None if it can."""

    def start(self, workload: Workload) -> str | None:
        """Start a workload unless its name exists. Return its host, or None if only `observe` can tell the host."""

    def names(self) -> set[str]:
        """Return the names of the workloads that have been started and not stopped."""

    def observe(self, name: str) -> Observation: ...

    def stop(self, name: str) -> None:
        """End a workload and its child processes, and clean up after it. An absent workload is not an error."""

    def close(self) -> None:
        """Release what this server holds. Called when the server shuts down."""
