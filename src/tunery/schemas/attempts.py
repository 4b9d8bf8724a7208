"""What a workload and the control plane say to each other under `/internal/attempts/{id}/`.

A workload is a process or pod that the control plane starts, and an attempt is one run of it. The workload fetches its
spec and its inputs, sends heartbeats and reports, and ends with a `Result`. Workloads of the previous release refuse
unknown fields, so declare a new field of a spec with `job_options.option`.
"""

from typing import Annotated, Any, Literal

from pydantic import Field

from tunery.schemas.base import Input
from tunery.schemas.datasets import Dataset
from tunery.schemas.deployments import MergeCheck
from tunery.schemas.estimates import Seconds, Shape, Work
from tunery.schemas.evaluations import EvaluationSettings
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.job_options import JobOptions, ReinforcementOptions, option
from tunery.schemas.jobs import JobError, Level
from tunery.schemas.models import (
    ADAPTER_FILES,
    FULL_BITS,
    MAX_RANK,
    MODEL_FILE,
    BaseBits,
    CatalogEntry,
    Layers,
    Precision,
)
from tunery.schemas.pool_layouts import ONE_GPU, PoolGpus, PoolLayout
from tunery.schemas.tasks import Task

AttemptKind = Literal["admit", "train", "merge", "evaluate", "engine", "sandbox", "learner"]

# The names of the environment variables that a workload is started with.
URL_VARIABLE = "TUNERY_ATTEMPT_URL"
TOKEN_VARIABLE = "TUNERY_ATTEMPT_TOKEN"
HOST_VARIABLE = "TUNERY_LISTEN_HOST"
PORT_VARIABLE = "TUNERY_LISTEN_PORT"  # the port of a training pool's replica. If unset, it takes any free one
GPUS_VARIABLE = "TUNERY_GPUS"
CORES_VARIABLE = "TUNERY_POD_CORES"  # the cores that a pod has requested, rounded up
NODE_VARIABLE = "TUNERY_NODE"  # which of a training pool's nodes this is. If unset, it is node 0
RENDEZVOUS_PORT_VARIABLE = "TUNERY_RENDEZVOUS_PORT"  # where node 0 waits for the others. If unset, any free port
DISK_VARIABLE = "TUNERY_DISK_BYTES"  # the limit on the files of a training pool's pod
CACHE_TOKENS_VARIABLE = "TUNERY_CACHE_TOKENS"  # the size of the embedded engine's KV cache
PATIENCE_VARIABLE = "TUNERY_PATIENCE_SECONDS"  # how long the workload retries a request to the server
TENANT_HEADER = "Tunery-Tenant"  # tells a replica whose share of the engine an inference request uses
REQUEST_HEADER = "Tunery-Request"  # names an inference request, so that a gateway can later abandon it
ABANDON_PATH = "/abandon"
# How long a client keeps an idle connection to an engine. vLLM closes one after five seconds, and a request sent at
# that moment would fail.
ENGINE_KEEP_ALIVE_SECONDS = 2
HEARTBEAT_SECONDS = 1.0
PEER_LOST_STATUS = 75  # the exit status of a training pool's process that ends only because it has lost another
OPTIMIZER_STATE = "optimizer.safetensors"
CHECKPOINT_FILES = (*ADAPTER_FILES, OPTIMIZER_STATE)
# Error codes that pass from the control plane or an agent to the tenant.
DATA_DAMAGED = "data_damaged"  # a stored file is missing, or is not what was stored
ADAPTER_REFUSED = "adapter_refused"  # the engine cannot apply an adapter
BASE_MODEL_FAILED = "base_model_failed"  # the base model cannot be loaded, or its template or its output is broken
INVALID_ADAPTER = "invalid_adapter"
ENGINE_FAILED = "engine_failed"
REFUSED = "workload_refused"  # the control plane refused what a workload sent, such as a checkpoint
INTERNAL_ERROR = "internal_error"  # a workload crashed twice running at the same place
RANK_TOO_HIGH = "rank_too_high"  # an adapter's rank is above what the installation, or one replica, has room for
MemoryBytes = Annotated[
    int | None, Field(description="The GPU's or machine's memory that the workload may use, if known.")
]


class JobSpec(Input, JobOptions, ReinforcementOptions):
    """The instructions for a job's admission (the check of its files and graders) and for its training.

    The workload can download the `files`, `start/<file>`, `checkpoint/<file>` and its graders' bundles.
    """

    base_model: CatalogEntry
    tasks: list[Task] = Field(description="Empty for a supervised job or a trainer's job.")
    hyperparameters: Hyperparameters
    seed: int
    files: dict[str, Dataset] = Field(description="How to read each file, by the name of its input.")
    warm_start: bool  # whether the job starts from an adapter, whose files are `start/<file>`
    total_steps: int | None
    checkpoint_step: int | None  # the last step that is kept. Step 0, the first validation, has no files
    trained_tokens: int
    checkpoint_seconds: float
    allow_unconfined_graders: bool
    restarted: bool = Field(False, description="Whether this attempt replaces a lost one. Only earlier runners ask.")
    vllm_command: str | None = Field(None, description="Set if a pool of the job's own would sample with vLLM.")
    longest_prompt: int | None = None
    external: bool = Field(False, description="Whether this is a trainer's job, which has no files or tasks.")
    tinker_layers: Layers | None = option(None, example="all", description="Set if Tinker's client drives the job.")
    memory_bytes: MemoryBytes = None  # the memory for training, even in the spec of an admission
    gpus: PoolGpus = option(ONE_GPU, example={"per_node": 2})  # those for training, likewise


class SoleJob(Input):
    """The one job that a training pool's replica was started for, and whose needs its memory is planned for."""

    method: Literal["reinforcement", "supervised", "external"]
    hyperparameters: Hyperparameters
    longest_prompt: int | None
    open_ended: bool  # whether its sequences can fill the model's context, as episodes and a trainer's can
    warm_start: bool


class TrainingPoolSpec(Input):
    """The instructions for a replica of a training pool, whose attempt has the kind "learner". It has no inputs."""

    base_model: CatalogEntry
    base_bits: BaseBits = FULL_BITS
    key: str = Field(description="What its callers' tickets are signed with.")
    vllm_command: str | None = Field(None, description="Set if it starts a vLLM to sample with.")
    memory_bytes: MemoryBytes = None
    max_rank: int = MAX_RANK
    max_adapters: int = Field(1, description="The most jobs that are placed on it at once.")
    sole_job: SoleJob | None = Field(None, description="Null for a replica that jobs share.")
    gpus: PoolGpus = option(ONE_GPU, example={"per_node": 2})
    silence_seconds: float = option(30, example=60, description="One of its processes that is silent so long is lost.")


class PoolAccess(Input):
    """Where a runner's replica of the training pool listens, and the token that opens the runner's adapter there."""

    url: str
    token: str


class Share(Input):
    """One adapter's share of a training pool's time, since the adapter was created."""

    seconds: Seconds
    saved_seconds: Seconds = Field(description="What `seconds` was when the adapter's files were last written.")


class PoolReport(Input):
    """What a replica of a training pool adds to its heartbeat. Each figure only grows, so a late report is harmless."""

    shares: dict[str, Share] = Field(description="By the id of each runner's attempt.")
    busy_seconds: Seconds = Field(description="How long it has worked for anyone: the sum of all shares, ever.")
    stopping: bool = Field(False, description="Whether it was told that its machine is being taken back.")
    layout: PoolLayout | None = option(None, example={}, description="Set by a replica that has several GPUs.")


class EvaluationSpec(Input):
    """The instructions for an evaluation. The workload can download `file` and its graders' bundles."""

    settings: EvaluationSettings
    file: Dataset
    rows_done: int
    allow_unconfined_graders: bool


class MergeSpec(Input):
    """The instructions for merging an adapter into its base model.

    The workload can download `adapter/<file>` and any `prompts`. It uploads its outputs under step 0.
    """

    base_model: CatalogEntry
    precisions: list[Precision] = Field(description="The precisions to try, in order.")
    thinking: bool
    prompts: Dataset | None
    memory_bytes: MemoryBytes = None
    float32_fits: bool = Field(True, description="Whether a replica would have room for the model in float32.")


class Probe(Input):
    """A prompt, and the log-probability that the adapter gives its likeliest next token."""

    token_ids: list[int] = Field(max_length=4096)
    logprob: float


class Merge(Input):
    """A merged model: its files, and how closely it matches the adapter."""

    precision: Precision
    check: MergeCheck
    files: list[Annotated[str, Field(pattern=MODEL_FILE)]] = Field(min_length=1, max_length=1000)
    probes: list[Probe] = Field(max_length=32)


class EngineSpec(Input):
    """The instructions for a replica that serves a model. It can download `<adapter id>/<file>` or `merged/<file>`."""

    base_model: CatalogEntry
    engine: Literal["embedded", "vllm"]
    vllm_command: str
    api_key: str
    max_adapters: int = Field(description="Zero for a dedicated replica, which runs with no LoRA at all.")
    merge: Merge | None = None
    memory_bytes: MemoryBytes = None
    max_rank: int = option(MAX_RANK, example=256, description="The highest rank of the adapters that it must serve.")


class Ports(Input):
    """The ports of a replica's inference engine, and of the agent beside it that loads adapters."""

    engine: int = Field(ge=1, le=65535)
    agent: int = Field(ge=1, le=65535)


class Heartbeat(Input):
    progress: int = Field(ge=0, lt=2**63, description="Changes whenever the workload gets something done.")
    held_up: bool = Field(False, description="Whether the workload is waiting for the platform, unbilled.")
    ports: Ports | None = Field(None, description="Set once a replica is ready.")
    adapters: list[str] = Field([], description="The ids of the adapters that a replica has loaded.")
    max_rank: int = option(MAX_RANK, example=256, description="The highest rank that a replica was started for.")
    pool: PoolReport | None = option(None, example={"shares": {}, "busy_seconds": 0})


class HeartbeatReply(Input):
    commands: list[Literal["cancel", "pause", "preempt"]] = []
    pinned: list[str] = Field([], description="The adapters that a replica must keep loaded.")
    ended: list[str] = option([], example=["train-1"], description="The adapters that a training pool must drop.")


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
    dropped_seconds: float = Field(0, ge=0, description="Time spent on a later step that will be run again.")
    seconds: Seconds = Field(0, description="Time spent saving the checkpoint.")
    later_seconds: Seconds = Field(
        0, description="Time spent on later steps during the upload. The next checkpoint bills it."
    )


class Admission(Input):
    """What the check of a job's files and base model found."""

    training_rows: int = Field(ge=1)
    overlap: list[str] = Field(
        [], max_length=1000, description="The validation rows whose prompts are also in a training file."
    )
    modules: dict[str, tuple[int, int]] = Field(
        description="The output and input sizes of the base model's linear layers."
    )
    shape: Shape | None = None


class Crash(Input):
    """An exception that nothing expected. It is retried, unless the last crash was at the same place."""

    place: str = Field(max_length=1000, description="The exception's type, and the lines of code that raised it.")
    message: str = Field(max_length=1000)
    traceback: str = Field(max_length=4000, description="For the server's log.")


class Result(Input):
    """A workload's final report. An error is never retried. A workload that ends with no result is."""

    error: JobError | None = None
    crash: Crash | None = option(None, example={"place": "KeyError a.py:1", "message": "KeyError", "traceback": ""})
    admission: Admission | None = None
    merge: Merge | None = None
    paused: bool = False
    preempted: bool = Field(False, description="Whether the workload was told to stop, and has saved its work.")
