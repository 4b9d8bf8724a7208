"""The server's settings. Each is read from the variable `TUNERY_<NAME>`."""

from pathlib import Path
from typing import Literal

from pydantic import ByteSize, Field, SecretStr, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict
from yarl import URL

from tunery.core.compute.kubernetes.config import Cluster

HOUR = 3600
DAY = 24 * HOUR


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TUNERY_", env_ignore_empty=True, validate_default=True)

    data_dir: Path = Field(Path("tunery-data"), description="Holds the database, blobs and workloads' folders.")
    admin_key: SecretStr | None = Field(
        None, description="The operator's key. If unset, one is generated and shown once."
    )
    metrics_key: SecretStr | None = Field(None, description="A key that opens `/metrics` alone, for Prometheus.")
    database_url: str | None = Field(
        None,
        pattern="^(sqlite:/|postgres(ql)?:)//",
        repr=False,
        description="`postgresql://...` or `sqlite:///...`. The default is SQLite in the data folder.",
    )
    blob_url: str | None = Field(
        None,
        pattern="^(file:///|s3://[^/])",
        description="`s3://bucket/prefix` or `file:///...`. The default is in the data folder. For S3, boto3's "
        "`AWS_*` variables give the credentials, and `AWS_ENDPOINT_URL_S3` another store.",
    )
    models_dir: Path | None = Field(
        None, description="For copies of base models. The default is `models` in the data folder."
    )
    compute: Literal["local", "kubernetes"] = Field("local", description="Where workloads run.")
    fork_workloads: bool = Field(
        True,
        description="On one Linux machine, keep torch imported after the first CPU workload, in about 500 MB, so that "
        "later ones start at once.",
    )
    gpu_memory: ByteSize | None = Field(
        None, gt=0, description="On one machine: what a workload may take of the GPU, as in `24GB`. The default is all."
    )
    cpu_memory: ByteSize | None = Field(
        None, gt=0, description="On one machine: the same for a workload on the CPU, of the machine's memory."
    )
    kubernetes: Cluster | None = Field(None, description="How pods are made, as JSON. The chart sets it.")
    internal_url: str | None = Field(
        None, pattern="^https?://", description="Where workloads reach the API. The default is this server."
    )
    public_port: int | None = Field(
        None, ge=1, le=65535, description="A second port, without internal and admin routes, metrics or the admin key."
    )
    reconcile: bool = Field(True, description="False makes a replica that only answers requests.")
    drain_seconds: int = Field(10, ge=0, description="How long open requests get once the server is told to stop.")
    log_format: Literal["text", "json"] = Field(
        "text", description="`json` also logs each request, and needs `TUNERY_ADMIN_KEY`."
    )
    engine: Literal["embedded", "vllm"] = Field("embedded", description="What serves models.")
    cpu_engine: Literal["embedded", "vllm"] | None = Field(
        None,
        description="What serves models on the `cpu` profile. The default is `TUNERY_ENGINE`, or the embedded engine "
        "beside the vLLM of `tunery install-vllm`, which needs a GPU.",
    )
    rollouts: Literal["auto", "embedded", "vllm"] = Field(
        "auto", description="What samples in training. `auto` is vLLM on a GPU where that serves too."
    )
    vllm_command: str = Field("vllm", description="The program that is run for vLLM.")
    allow_unconfined_graders: bool = Field(
        False, description="Where the sandbox cannot be set up, run graders without it instead of refusing."
    )

    secret_key: SecretStr | None = Field(
        None,
        min_length=32,
        description="32 characters or more, which encrypt tenants' outside keys and webhooks' secrets. If unset, one "
        "is kept in `secret-key` in the data folder. After a change, tenants must set their endpoints and "
        "webhooks again.",
    )
    allowed_destinations: str | None = Field(
        None,
        description="URL prefixes, divided by commas, that judges, `http` graders, evaluations and webhooks may call. "
        "Any tenant can call any of them.",
    )
    package_index: str | None = Field(None, description="For graders' requirements. The default is pip's own.")

    stripe_key: SecretStr | None = Field(
        None, description="A secret key for Stripe. Without it, no payment is collected."
    )
    stripe_webhook_secrets: SecretStr | None = Field(
        None, description="The signing secrets of its event destinations, divided by commas."
    )
    stripe_return_url: str | None = Field(
        None, pattern="^https?://", description="A page of yours, to which Checkout and the portal lead back."
    )
    stripe_api_url: str | None = Field(None, pattern="^https?://", description="For a proxy in front of Stripe's API.")
    payment_grace_days: float = Field(7, ge=0, le=365, description="From a failed payment to suspension.")

    max_running_jobs: int = Field(2, ge=1, description="Jobs that train at once, over all tenants.")
    max_running_jobs_per_tenant: int = Field(1, ge=1, description="Jobs that one tenant trains at once.")
    max_unfinished_jobs_per_tenant: int = Field(100, ge=1, description="Beyond this, a new job gets 429.")
    max_retries: int = Field(3, ge=0, description="Crashes in a row, with no new checkpoint, that a job survives.")
    checkpoint_seconds: float = Field(60, ge=0, description="A step that ends this long after a checkpoint makes one.")
    rollout_megabytes: float = Field(64, gt=0, description="Rollouts that a job keeps. Its oldest steps go first.")
    rollout_days: float = Field(30, ge=0, description="How long a finished job keeps its rollouts.")
    checkpoint_days: float = Field(
        90,
        ge=0,
        description="After this a finished job keeps only its best and last checkpoints, and any in use. Like "
        "`TUNERY_ROLLOUT_DAYS`, it holds for jobs that finish after it is set.",
    )
    pending_timeout_seconds: float = Field(3600, gt=0, description="A pod that cannot start for this long fails.")
    queue_timeout_seconds: float = Field(DAY, gt=0, description="A job that waits this long for its turn fails.")
    attempt_timeout_seconds: float = Field(7 * DAY, gt=0, description="A job that runs this long at a stretch fails.")
    heartbeat_timeout_seconds: float = Field(30, ge=2, description="A workload silent this long is replaced.")
    stall_timeout_seconds: float = Field(1800, gt=0, description="A workload idle this long is replaced.")

    cold_start_seconds: float = Field(120, gt=0, description="How long a request waits for an engine before 503.")
    pool_idle_seconds: float = Field(600, ge=3, description="A replica that is not needed for this long stops.")
    pool_max_replicas: int = Field(1, ge=1, le=100, description="For a shared pool that has no maximum of its own.")
    requests_per_replica: int = Field(32, ge=1, description="Requests in progress that call for another replica.")
    max_loaded_adapters: int = Field(32, ge=1, description="Adapters that one engine keeps loaded.")

    @field_validator("internal_url")
    @classmethod
    def _without_a_slash(cls, url: str | None) -> str | None:
        return url and url.rstrip("/")

    @field_validator("stripe_webhook_secrets", "stripe_return_url")
    @classmethod
    def _needed_with_stripe(cls, value: object, info: ValidationInfo) -> object:
        if info.data.get("stripe_key") and not value:
            raise ValueError("it is needed where TUNERY_STRIPE_KEY is set")
        return value

    @field_validator("compute")
    @classmethod
    def _shares_its_state(cls, compute: str, info: ValidationInfo) -> str:
        shared = (info.data.get("database_url") or "").startswith("postgres") and (
            info.data.get("blob_url") or ""
        ).startswith("s3")
        if compute == "kubernetes" and not (shared and info.data.get("models_dir")):
            raise ValueError("kubernetes needs PostgreSQL, S3 and TUNERY_MODELS_DIR, which every replica can reach")
        return compute

    @field_validator("allowed_destinations")
    @classmethod
    def _urls(cls, listed: str | None) -> str | None:
        prefixes = (listed or "").replace(",", " ").split()
        for prefix in prefixes:
            if URL(prefix).scheme not in ("http", "https") or not URL(prefix).host:
                raise ValueError(f"{prefix!r} must start with http:// or https://")
        return " ".join(prefixes) or None

    @field_validator("data_dir", "models_dir")
    @classmethod
    def _absolute(cls, folder: Path | None) -> Path | None:
        return folder and folder.expanduser().resolve()

    @property
    def runs_vllm_here(self) -> bool:
        return "vllm" in (self.engine, self.cpu_engine, self.rollouts) and self.compute == "local"

    def engine_on(self, device: str) -> Literal["embedded", "vllm"]:
        return (self.cpu_engine or self.engine) if device == "cpu" else self.engine

    def samples_with_vllm(self, device: str) -> bool:
        """On a CPU, vLLM takes longer to start than a short job does to run."""
        return self.rollouts == "vllm" or (self.rollouts == "auto" and self.engine == "vllm" and device == "cuda")
