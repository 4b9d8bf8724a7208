"""The operator's settings for workloads' pods. The Helm chart writes them to TUNERY_KUBERNETES, in camelCase."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from tunery.schemas.pool_layouts import MAX_GPUS_PER_NODE, MAX_NODES, PoolGpus

Objects = list[dict[str, Any]]
# What a pod is for. A `training` pod is a replica of a training pool, or a merge. A `utility` pod loads no weights: it
# checks a new job, is a job's runner, runs an evaluation or runs the graders that a tenant tries. It uses the placement
# of that name.
Role = Literal["training", "serving", "utility"]


class _Section(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid")


class Placement(_Section):
    """The nodes and resources for a base model's pods. `training` and `serving` override the other fields."""

    gpus: int = Field(0, ge=0, le=MAX_GPUS_PER_NODE)  # of each pod
    # These four apply only to a training pool's replica. `PoolGpus` describes them.
    nodes: int = Field(1, ge=1, le=MAX_NODES)
    sampler_gpus: int | None = Field(None, ge=0)
    sampler_replicas: int | None = Field(None, ge=1)
    always_shard: bool = False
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
        """Return this placement with the role's overrides applied. Of these, only serving uses several GPUs."""
        merged = self._with({"training": self.training, "serving": self.serving}.get(role))
        return merged if role == "serving" else merged.model_copy(update={"gpus": min(1, merged.gpus)})

    def for_pool(self) -> "Placement":
        """Return what each pod of a training pool's replica gets: the `training` overrides, and all their GPUs."""
        return self._with(self.training)

    def pool_gpus(self) -> PoolGpus:
        """Return the GPUs of a training pool's replica. A pod with no GPU counts as having one."""
        pool = self.for_pool()
        return PoolGpus(
            nodes=pool.nodes,
            per_node=max(1, pool.gpus),
            for_samplers=pool.sampler_gpus,
            sampler_replicas=pool.sampler_replicas,
            always_shard=pool.always_shard,
        )

    def for_runner(self) -> "Placement":
        """Return what a job's runner gets from the `utility` placement: its `training` overrides, and never a GPU."""
        return self.for_role("training").model_copy(update={"gpus": 0})

    def _with(self, overrides: "Placement | None") -> "Placement":
        return self.model_copy(update=overrides.model_dump(exclude_unset=True) if overrides else {})


class Scheduling(_Section):
    """The labels and the priority of one role's pods."""

    labels: dict[str, str] = {}
    priority_class_name: str | None = None


class Cluster(_Section):
    """The whole of TUNERY_KUBERNETES."""

    namespace: str
    installation: str = Field(
        description="A label on this installation's workloads, so that another installation leaves them alone."
    )
    image: str
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: Objects = []
    python: str = "python"
    service_account_name: str | None = None
    user: int = Field(10001, ge=1)
    model_cache_claim: str
    compile_cache: Path | None = Field(
        None, description="The folder for vLLM's compiled kernels, at the top of the model cache as servers mount it."
    )
    grace_seconds: int = Field(120, ge=1)
    env: Objects = []
    volumes: Objects = []
    volume_mounts: Objects = []
    placements: dict[str, Placement] = {"cpu": Placement(), "utility": Placement()}
    roles: dict[Role, Scheduling] = {}
