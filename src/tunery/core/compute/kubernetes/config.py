"""The operator's settings for workloads' pods. The Helm chart writes them to TUNERY_KUBERNETES, in camelCase."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from tunery.schemas.pool_layouts import MAX_GPUS_PER_NODE, MAX_NODES, PoolGpus

Objects = list[dict[str, Any]]
# What a pod is for. A `training` pod is a replica of a training pool, or a merge. A `utility` pod loads no weights: it
# checks a new job, is a job's runner, runs an evaluation or runs the graders that a tenant tries. It uses the placement
# of that name.
Role = Literal["training", "serving", "utility"]
_POOL_FIELDS = {"nodes", "sampler_gpus", "sampler_replicas", "always_shard"}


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
    extra_resources: dict[str, str | int] = {}  # from other device plugins, such as one for RDMA
    node_selector: dict[str, str] = {}
    tolerations: Objects = []
    runtime_class_name: str | None = None
    image: str | None = None
    training: "Placement | None" = None
    serving: "Placement | None" = None

    def for_role(self, role: Role) -> "Placement":
        """Return this placement with the role's overrides applied. Only `serving` keeps more than one GPU."""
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
    gather_seconds: int = Field(
        300, ge=1, description="How long some of a replica's pods may hold their nodes while the others have none."
    )
    network_policies: bool = Field(True, description="Whether a replica with several pods gets a NetworkPolicy.")
    env: Objects = []
    volumes: Objects = []
    volume_mounts: Objects = []
    placements: dict[str, Placement] = {"cpu": Placement(), "utility": Placement()}
    roles: dict[Role, Scheduling] = {}

    @model_validator(mode="after")
    def _pools_can_be_laid_out(self) -> Self:
        for name, placement in self.placements.items():
            without_pools = [placement.serving, *([placement, placement.training] if name == "utility" else [])]
            if misplaced := [field for each in without_pools if each for field in each.model_fields_set & _POOL_FIELDS]:
                field = to_camel(misplaced[0])
                raise ValueError(f"placements.{name}: {field} is for training pools, so not for serving or utility")
            try:
                placement.pool_gpus()
            except ValidationError as error:
                problem = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise ValueError(f"placements.{name}: {problem}. Change samplerGpus or samplerReplicas") from None
        return self
