"""How the operator wants pods made. The chart writes this, with Kubernetes' own spelling of names."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

Objects = list[dict[str, Any]]
Role = Literal["training", "serving", "utility"]


class _Section(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid")


class Placement(_Section):
    """Where a base model's pods go, and what they get. A role's section overrides the rest."""

    gpus: int = Field(0, ge=0, le=16)
    gpu_resource: str = "nvidia.com/gpu"
    gpu_memory: str | None = Field(None, pattern=r"^[1-9][0-9]*(\.[0-9]+)?(M|Mi|G|Gi)$")  # of each GPU
    cpu: str | float = 1
    memory: str = "4Gi"
    shared_memory: str = "1Gi"
    disk: str | None = None
    node_selector: dict[str, str] = {}
    tolerations: Objects = []
    runtime_class_name: str | None = None
    image: str | None = None
    training: "Placement | None" = None
    serving: "Placement | None" = None

    def for_role(self, role: Role) -> "Placement":
        """Training and merging use one GPU at most."""
        own = {"training": self.training, "serving": self.serving}.get(role)
        merged = self.model_copy(update=own.model_dump(exclude_unset=True) if own else {})
        return merged if role == "serving" else merged.model_copy(update={"gpus": min(1, merged.gpus)})


class Scheduling(_Section):
    labels: dict[str, str] = {}
    priority_class_name: str | None = None


class Cluster(_Section):
    namespace: str
    installation: str = Field(description="Labels its workloads, so that two installations leave each other's alone.")
    image: str
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: Objects = []
    python: str = "python"
    service_account_name: str | None = None
    user: int = Field(10001, ge=1)
    model_cache_claim: str
    compile_cache: Path | None = Field(
        None, description="A folder at the top of the model cache, as servers see it, for what vLLM compiles."
    )
    grace_seconds: int = Field(120, ge=1)
    env: Objects = []
    volumes: Objects = []
    volume_mounts: Objects = []
    placements: dict[str, Placement] = {"cpu": Placement(), "utility": Placement()}
    roles: dict[Role, Scheduling] = {}
