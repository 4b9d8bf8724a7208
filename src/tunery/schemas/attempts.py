"""What a workload and the control plane say to each other under `/internal/attempts/{id}/`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tunery.schemas.base import Input
from tunery.schemas.datasets import Dataset
from tunery.schemas.deployments import MergeCheck
from tunery.schemas.estimates import Seconds, Shape, Work
from tunery.schemas.evaluations import EvaluationSettings
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.jobs import JobError, Level
from tunery.schemas.models import ADAPTER_FILES, MODEL_FILE, CatalogEntry, Precision
from tunery.schemas.tasks import Task

AttemptKind = Literal["admit", "train", "merge", "evaluate", "engine"]

URL_VARIABLE = "TUNERY_ATTEMPT_URL"
TOKEN_VARIABLE = "TUNERY_ATTEMPT_TOKEN"
HOST_VARIABLE = "TUNERY_LISTEN_HOST"
GPUS_VARIABLE = "TUNERY_GPUS"
CACHE_TOKENS_VARIABLE = "TUNERY_CACHE_TOKENS"
PATIENCE_VARIABLE = "TUNERY_PATIENCE_SECONDS"
HEARTBEAT_SECONDS = 1.0
OPTIMIZER_STATE = "optimizer.safetensors"
CHECKPOINT_FILES = (*ADAPTER_FILES, OPTIMIZER_STATE)
MemoryBytes = Annotated[int | None, Field(description="What it may use of a GPU or a machine, where that is known.")]


class JobSpec(Input):
    """All that admission or training needs to know.

    Its inputs are its `files`, `start/<file>`, `checkpoint/<file>` and its graders' bundles.
    """

    base_model: CatalogEntry
    tasks: list[Task] = Field(description="None for a supervised job.")
    hyperparameters: Hyperparameters
    seed: int
    files: dict[str, Dataset] = Field(description="By the name of the input.")
    warm_start: bool
    total_steps: int | None
    checkpoint_step: int | None
    trained_tokens: int
    checkpoint_seconds: float
    allow_unconfined_graders: bool
    restarted: bool = Field(False, description="Whether it replaces an attempt that was lost, so its start is free.")
    vllm_command: str | None = Field(None, description="Set if rollouts come from a vLLM of the job's own.")
    longest_prompt: int | None = None
    external: bool = Field(False, description="Whether it is a trainer's, with no files or tasks.")
    memory_bytes: MemoryBytes = None  # in training, whether or not this attempt is the one that trains


class EvaluationSpec(Input):
    """Its inputs are `file` and its graders' bundles."""

    settings: EvaluationSettings
    file: Dataset
    rows_done: int
    allow_unconfined_graders: bool


class MergeSpec(Input):
    """Its inputs are `adapter/<file>` and, if it has any, `prompts`. Its outputs go under step 0."""

    base_model: CatalogEntry
    precisions: list[Precision] = Field(description="To try, in this order.")
    thinking: bool
    prompts: Dataset | None
    memory_bytes: MemoryBytes = None
    float32_fits: bool = Field(True, description="Whether a replica would have room for the model in float32.")


class Probe(Input):
    """A prompt, and the log-probability that the adapter gives its likeliest next token."""

    token_ids: list[int] = Field(max_length=4096)
    logprob: float


class Merge(Input):
    precision: Precision
    check: MergeCheck
    files: list[Annotated[str, Field(pattern=MODEL_FILE)]] = Field(min_length=1, max_length=1000)
    probes: list[Probe] = Field(max_length=32)


class EngineSpec(Input):
    """All that a replica needs to know. Its inputs are `<adapter id>/<file>`, or `merged/<file>`."""

    base_model: CatalogEntry
    engine: Literal["embedded", "vllm"]
    vllm_command: str
    api_key: str
    max_adapters: int = Field(description="Zero for a dedicated replica, which runs with no LoRA at all.")
    merge: Merge | None = None
    memory_bytes: MemoryBytes = None


class Ports(Input):
    engine: int = Field(ge=1, le=65535)
    agent: int = Field(ge=1, le=65535)


class Heartbeat(Input):
    progress: int = Field(ge=0, lt=2**63, description="Changes whenever the workload gets something done.")
    held_up: bool = Field(False, description="Whether it is waiting out a fault of ours, which is not billed.")
    ports: Ports | None = Field(None, description="Set once a replica is ready.")
    adapters: list[str] = Field([], description="The ids of those that a replica has loaded.")


class HeartbeatReply(Input):
    commands: list[Literal["cancel", "pause"]] = []
    pinned: list[str] = Field([], description="The adapters that a replica must keep loaded.")


class EventReport(Input):
    key: str = Field(max_length=100, description="A report with a key already used replaces that event.")
    message: str = Field(max_length=20_000)
    level: Level = "info"
    type: Literal["message", "metrics"] = "message"
    data: dict[str, Any] = {}
    work: Work | None = None


class Manifest(Input):
    """Commits the outputs uploaded under `<step>/` as a checkpoint."""

    step: int = Field(ge=1, lt=2**31)
    metrics: dict[str, float]
    trained_tokens: int = Field(ge=0, lt=2**63)
    dropped_seconds: float = Field(0, ge=0, description="Spent on a later step, which will be run again.")
    seconds: Seconds = Field(0, description="Spent on saving it.")
    later_seconds: Seconds = Field(
        0, description="Spent on later steps during its upload. Their checkpoint bills them."
    )


class Admission(Input):
    training_rows: int = Field(ge=1)
    overlap: list[str] = Field([], max_length=1000, description="Where validation has a prompt that training has too.")
    modules: dict[str, tuple[int, int]] = Field(description="The base model's linear layers: outputs, inputs.")
    shape: Shape | None = None


class Result(Input):
    """A workload's last word. With an error the job fails; a workload that says nothing is retried."""

    error: JobError | None = None
    admission: Admission | None = None
    merge: Merge | None = None
    paused: bool = False
    preempted: bool = Field(False, description="It was told to stop, and has saved its work.")
