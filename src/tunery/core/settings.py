"""The server's settings. Each is read from the environment variable `TUNERY_<NAME>`.

`docs/generate.py` turns the descriptions into docs/settings.md.
"""

from pathlib import Path
from typing import Literal

from pydantic import ByteSize, Field, SecretStr, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict
from yarl import URL

from tunery.core.compute.kubernetes.config import Cluster
from tunery.schemas.models import MAX_RANK, RANK_CEILING
from tunery.schemas.pool_layouts import MAX_GPUS_PER_NODE, PoolGpus
from tunery.schemas.storage import MAX_QUOTA_BYTES

HOUR = 3600
DAY = 24 * HOUR


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TUNERY_", env_ignore_empty=True, validate_default=True)

    data_dir: Path = Field(
        Path("tunery-data"),
        description="The data folder, which holds the database, stored files and workloads' working folders.",
    )
    admin_key: SecretStr | None = Field(
        None, description="The operator's API key. If unset, a key is generated and shown once."
    )
    metrics_key: SecretStr | None = Field(
        None, description="A key for Prometheus, which gives access only to `/metrics`."
    )
    database_url: str | None = Field(
        None,
        pattern="^(sqlite:/|postgres(ql)?:)//",
        repr=False,
        description="The database: `postgresql://...` or `sqlite:///...`. The default is SQLite in the data folder.",
    )
    blob_url: str | None = Field(
        None,
        pattern="^(file:///|s3://[^/])",
        description="Where datasets and checkpoints are stored: `s3://bucket/prefix` or `file:///...`. The default is "
        "in the data folder. For S3, boto3's `AWS_*` variables give the credentials, and `AWS_ENDPOINT_URL_S3` "
        "selects an S3-compatible store.",
    )
    models_dir: Path | None = Field(
        None, description="The folder for copies of base models. The default is `models` in the data folder."
    )
    min_free_disk: ByteSize | None = Field(
        None,
        ge=32 * 2**20,
        description="How much of the disk to keep free for the database, such as `5GB`. Uploads and checkpoints that "
        "would leave less are refused. The default is a twentieth of the disk, from 32 MiB to 1 GiB.",
    )
    storage_quota: ByteSize | None = Field(
        None,
        le=MAX_QUOTA_BYTES,
        description="The storage quota that a new tenant starts with, such as `20GB`. The default is 50 GB, or a "
        "quarter of the disk that holds the blobs if that is less.",
    )
    compute: Literal["local", "kubernetes"] = Field(
        "local", description="Where workloads (the processes that train, serve and evaluate models) run."
    )
    fork_workloads: bool = Field(
        True,
        description="With local compute on Linux, keep a process with torch imported after the first CPU workload, so "
        "that later workloads start at once. That process takes about 500 MB of memory.",
    )
    gpu_memory: ByteSize | None = Field(
        None,
        gt=0,
        description="With local compute, how much of a GPU's memory a workload may use, such as `24GB`. As many "
        "workloads as fit then share a GPU. By default each has its GPUs to itself.",
    )
    cpu_memory: ByteSize | None = Field(
        None, gt=0, description="With local compute, how much of the machine's memory a CPU workload may use."
    )
    training_gpus: int = Field(
        1,
        ge=1,
        le=MAX_GPUS_PER_NODE,
        description="With local compute, how many GPUs each replica of a training pool gets.",
    )
    training_cpu_ranks: int = Field(
        1,
        ge=1,
        le=MAX_GPUS_PER_NODE,
        description="The same for a model that runs on a CPU, where a process stands for a GPU and is billed as one.",
    )
    sampler_gpus: int | None = Field(
        None, ge=0, description="How many of those GPUs sample, and do not learn. By default the memory plan chooses."
    )
    sampler_replicas: int | None = Field(
        None, ge=1, description="How many copies of the model the samplers' GPUs hold. By default, as many as fit."
    )
    always_shard: bool = Field(
        False, description="With local compute, shard a model over the learner's GPUs even if it fits on one."
    )
    kubernetes: Cluster | None = Field(
        None, description="The configuration of workloads' pods, as JSON. The Helm chart sets it."
    )
    internal_url: str | None = Field(
        None, pattern="^https?://", description="The URL at which workloads reach the API. The default is this server."
    )
    public_port: int | None = Field(
        None,
        ge=1,
        le=65535,
        description="A second port for public traffic. It has no internal or admin routes or metrics, "
        "and refuses the admin key.",
    )
    reconcile: bool = Field(
        True,
        description="Whether this server does background work, such as starting jobs. If false, it only answers "
        "requests.",
    )
    drain_seconds: int = Field(
        10, ge=0, description="How long requests in progress get to finish once the server is told to stop."
    )
    log_format: Literal["text", "json"] = Field(
        "text", description="The format of the log. `json` also logs each request, and needs `TUNERY_ADMIN_KEY`."
    )
    engine: Literal["embedded", "vllm"] = Field("embedded", description="The inference engine that serves models.")
    cpu_engine: Literal["embedded", "vllm"] | None = Field(
        None,
        description="The inference engine for models on the `cpu` hardware profile. The default is `TUNERY_ENGINE`, or "
        "`embedded` if vLLM came from `tunery install-vllm`, because that build needs a GPU.",
    )
    rollouts: Literal["auto", "embedded", "vllm"] = Field(
        "auto",
        description="The engine that samples rollouts in training. `auto` uses vLLM for a job on a GPU if "
        "`TUNERY_ENGINE` is `vllm`, and otherwise the embedded engine.",
    )
    vllm_command: str = Field("vllm", description="The name or path of vLLM's executable.")
    allow_unconfined_graders: bool = Field(
        False, description="Where the sandbox cannot be set up, run graders without it instead of refusing."
    )

    secret_key: SecretStr | None = Field(
        None,
        min_length=32,
        description="A secret of 32 characters or more, which encrypts tenants' keys for outside endpoints and their "
        "webhooks' secrets. If unset, a secret is generated and kept in `secret-key` in the data folder. If it "
        "changes, tenants must set their endpoints and webhooks again.",
    )
    allowed_destinations: str | None = Field(
        None,
        description="Comma-separated URL prefixes that judges, `http` graders, evaluations and webhooks may call. "
        "Any tenant can call any of them.",
    )
    package_index: str | None = Field(
        None, description="The package index from which graders' requirements are installed. The default is pip's."
    )

    stripe_key: SecretStr | None = Field(
        None, description="A secret key for Stripe. Without it, no payment is collected."
    )
    stripe_webhook_secrets: SecretStr | None = Field(
        None, description="The signing secrets of your Stripe event destinations, separated by commas."
    )
    stripe_return_url: str | None = Field(
        None,
        pattern="^https?://",
        description="The page of your site to which Stripe's Checkout and customer portal send users back, "
        "unless they came from the console.",
    )
    stripe_api_url: str | None = Field(
        None, pattern="^https?://", description="The URL of Stripe's API, if you reach it through a proxy."
    )
    payment_grace_days: float = Field(
        7, ge=0, le=365, description="How many days pass between a failed payment and suspension."
    )

    max_running_jobs: int = Field(
        2,
        ge=1,
        description="How many machines training may hold at once, across all tenants. Each replica of a training pool "
        "is one machine, whether several jobs share it or one job has it to itself.",
    )
    max_jobs_per_replica: int = Field(
        8, ge=1, le=256, description="How many jobs may train at once on one shared replica of a training pool."
    )
    training_pool_idle_seconds: float = Field(
        300,
        ge=0,
        description="A training pool's replica that has had no job for this long stops. It stops sooner if other work "
        "needs its machine.",
    )
    max_running_jobs_per_tenant: int = Field(1, ge=1, description="How many jobs one tenant may train at once.")
    max_unfinished_jobs_per_tenant: int = Field(
        100, ge=1, description="How many unfinished jobs one tenant may have. Creating another returns 429."
    )
    max_retries: int = Field(
        3, ge=0, description="How many times a crashed job is retried. A new checkpoint resets the count."
    )
    checkpoint_seconds: float = Field(
        60,
        ge=0,
        description="A job saves a checkpoint after any step that ends at least this long after its last checkpoint.",
    )
    rollout_megabytes: float = Field(
        64, gt=0, description="How many megabytes of rollouts a job keeps. Those of its oldest steps are deleted first."
    )
    rollout_days: float = Field(30, ge=0, description="How long a finished job keeps its rollouts.")
    checkpoint_days: float = Field(
        90,
        ge=0,
        description="After this many days, a finished job keeps only its best and last checkpoints, and any in use. "
        "A change to this or to `TUNERY_ROLLOUT_DAYS` applies only to jobs that finish afterwards.",
    )
    pending_timeout_seconds: float = Field(3600, gt=0, description="A pod that cannot start for this long fails.")
    queue_timeout_seconds: float = Field(DAY, gt=0, description="A job that waits this long in the queue fails.")
    attempt_timeout_seconds: float = Field(
        7 * DAY, gt=0, description="A job that runs this long without a restart fails."
    )
    heartbeat_timeout_seconds: float = Field(
        30, ge=2, description="A workload that sends no heartbeat for this long is replaced."
    )
    stall_timeout_seconds: float = Field(
        1800, gt=0, description="A workload that makes no progress for this long is replaced."
    )

    cold_start_seconds: float = Field(
        120, gt=0, description="How long a request waits for an engine to start before it gets 503."
    )
    pool_idle_seconds: float = Field(600, ge=3, description="A replica that is not needed for this long stops.")
    pool_max_replicas: int = Field(
        1,
        ge=1,
        le=100,
        description="The most replicas in a shared pool (the engines that serve one base model to all tenants), "
        "unless the pool has its own maximum.",
    )
    requests_per_replica: int = Field(
        32, ge=1, description="How many concurrent requests a replica should handle before the pool adds another."
    )
    max_loaded_adapters: int = Field(32, ge=1, description="How many LoRA adapters one engine keeps loaded.")
    max_lora_rank: int = Field(
        MAX_RANK,
        ge=16,
        le=RANK_CEILING,
        description="The highest rank of a job, an imported adapter, or an adapter on a shared pool, from 16 to 256. "
        "A shared pool keeps room for this rank in every adapter's place.",
    )

    @field_validator("internal_url")
    @classmethod
    def _strip_trailing_slash(cls, url: str | None) -> str | None:
        return url and url.rstrip("/")

    @field_validator("stripe_webhook_secrets", "stripe_return_url")
    @classmethod
    def _require_with_stripe(cls, value: object, info: ValidationInfo) -> object:
        if info.data.get("stripe_key") and not value:
            raise ValueError("it is needed where TUNERY_STRIPE_KEY is set")
        return value

    @field_validator("compute")
    @classmethod
    def _require_shared_storage(cls, compute: str, info: ValidationInfo) -> str:
        has_postgres = (info.data.get("database_url") or "").startswith("postgres")
        has_s3 = (info.data.get("blob_url") or "").startswith("s3")
        if compute == "kubernetes" and not (has_postgres and has_s3 and info.data.get("models_dir")):
            raise ValueError("kubernetes needs PostgreSQL, S3 and TUNERY_MODELS_DIR, which every replica can reach")
        return compute

    @field_validator("sampler_gpus")
    @classmethod
    def _leave_the_learner_a_gpu(cls, for_samplers: int | None, info: ValidationInfo) -> int | None:
        counts = [info.data.get(name, 1) for name in ("training_gpus", "training_cpu_ranks")]
        if (for_samplers or 0) >= min((count for count in counts if count > 1), default=1):
            raise ValueError("it must be below TUNERY_TRAINING_GPUS, or TUNERY_TRAINING_CPU_RANKS for CPU models")
        return for_samplers

    @field_validator("sampler_replicas")
    @classmethod
    def _divide_the_samplers_gpus(cls, replicas: int | None, info: ValidationInfo) -> int | None:
        for_samplers = info.data.get("sampler_gpus")
        if replicas and (not for_samplers or for_samplers % replicas):
            raise ValueError("TUNERY_SAMPLER_GPUS must be set to a multiple of it")
        return replicas

    @field_validator("allowed_destinations")
    @classmethod
    def _parse_prefixes(cls, listed: str | None) -> str | None:
        prefixes = (listed or "").replace(",", " ").split()
        for prefix in prefixes:
            if URL(prefix).scheme not in ("http", "https") or not URL(prefix).host:
                raise ValueError(f"{prefix!r} must start with http:// or https://")
        return " ".join(prefixes) or None

    @field_validator("data_dir", "models_dir")
    @classmethod
    def _make_absolute(cls, folder: Path | None) -> Path | None:
        return folder and folder.expanduser().resolve()

    @property
    def runs_vllm_here(self) -> bool:
        return "vllm" in (self.engine, self.cpu_engine, self.rollouts) and self.compute == "local"

    def local_pool_gpus(self, device: str) -> PoolGpus:
        """Return what a training pool's replica gets with local compute, for a model that runs on this device."""
        count = self.training_gpus if device == "cuda" else self.training_cpu_ranks
        if count == 1:
            return PoolGpus()
        return PoolGpus(
            per_node=count,
            for_samplers=self.sampler_gpus,
            sampler_replicas=self.sampler_replicas,
            always_shard=self.always_shard,
        )

    def engine_on(self, device: str) -> Literal["embedded", "vllm"]:
        return (self.cpu_engine or self.engine) if device == "cpu" else self.engine

    def samples_with_vllm(self, device: str) -> bool:
        """Return whether training on `device` samples its rollouts with vLLM.

        `auto` never picks vLLM on a CPU, where it takes longer to start than a short job takes to run.
        """
        return self.rollouts == "vllm" or (self.rollouts == "auto" and self.engine == "vllm" and device == "cuda")
