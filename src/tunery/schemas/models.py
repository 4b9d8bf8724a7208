"""Base models, the adapters trained on them, and the names by which both are called."""

from typing import Annotated, Literal, Self

from pydantic import Field

from tunery.schemas.base import Input, Name, Output

MAX_RANK = 64
MAX_CONTEXT = 65_536
MAX_SAMPLED_ROWS = 256  # in one batch, in training
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
MODEL_SUFFIXES = ("json", "safetensors", "txt", "jinja", "model")
MODEL_FILE = rf"^[A-Za-z0-9][A-Za-z0-9._-]{{0,80}}\.({'|'.join(MODEL_SUFFIXES)})$"


Precision = Literal["float32", "bfloat16", "float16"]
Rate = Annotated[int, Field(ge=0, lt=2**63)]
BaseModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._/-]*$", max_length=200)]


def tensor_names(layer: str) -> tuple[str, str]:
    """PEFT's names for a layer's matrices: down to the rank, and back up."""
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


class HardwareProfile(Input):
    device: Literal["cpu", "cuda"]
    dtype: Precision
    sampling_tokens: int = Field(description="Most tokens held in the key-value cache at once.")
    training_tokens: int = Field(description="Most tokens in one backward pass, unless one sample is longer.")
    activation_checkpointing: bool
    recompute_above: int = Field(0, description="On the fast path, a pass of up to so many tokens is not checkpointed.")
    largest_pass: int | None = Field(None, description="Most tokens in a pass that holds one long prompt's answers.")
    placement: str | None = Field(None, description="Which of the cluster's placements. By default `cpu` or `gpu`.")


# The largest sizes that are worth using. `tunery.memory` lowers them to what a card or a machine has room for.
HARDWARE_PROFILES = {
    "cpu": HardwareProfile(
        device="cpu", dtype="float32", sampling_tokens=65_536, training_tokens=512, activation_checkpointing=False
    ),
    "gpu": HardwareProfile(
        device="cuda", dtype="bfloat16", sampling_tokens=65_536, training_tokens=4096, activation_checkpointing=True
    ),
}


class Prices(Input):
    """Each meter's rate, in micro-dollars per million units."""

    input_tokens: Rate
    output_tokens: Rate
    training_seconds: Rate
    dedicated_seconds: Rate = Field(
        default_factory=lambda given: given.get("training_seconds", 0),
        description="For each replica. The default is the rate of training, which takes the same hardware.",
    )


class CatalogEntry(Input):
    """A base model that the operator offers."""

    id: BaseModelName
    source: Name = Field(description="A Hugging Face id, the absolute path of a folder, or `s3://bucket/prefix`.")
    revision: Name | None = Field(None, description="The commit, or for a folder or S3 a hash of the files.")
    context_length: int = Field(ge=16, le=MAX_CONTEXT)
    hardware_profile: Literal["cpu", "gpu"] = "cpu"
    learning_rate: float = Field(1e-4, gt=0, le=1, description="The default for jobs.")
    prices: Prices
    chat_template: str | None = Field(None, min_length=1, max_length=100_000, description="Replaces the model's own.")
    tool_parser: Literal["hermes"] | None = Field(None, description="How it writes tool calls. Null refuses tools.")
    thinking: Literal["never", "optional", "always", "unprompted"] = Field(
        "never",
        description="Whether its template has a switch, opens every answer with `<think>`, or leaves it to the model.",
    )
    opens_thinking: bool = Field(False, description="Whether a prompt with thinking on ends in `<think>`.")
    precision: Precision | None = Field(None, description="Replaces the hardware profile's.")
    placement: Name | None = Field(None, description="One of the cluster's, in place of the hardware profile's own.")

    def in_precision(self, precision: Precision | None) -> Self:
        """Return the entry as a deployment in that precision serves it. None keeps its own."""
        return self.model_copy(update={"precision": precision}) if precision else self

    @property
    def vllm_takes_adapters(self) -> bool:
        """vLLM's LoRA kernels for CUDA work only in 16 bits."""
        return self.hardware.device == "cpu" or self.hardware.dtype != "float32"

    @property
    def hardware(self) -> HardwareProfile:
        profile = HARDWARE_PROFILES[self.hardware_profile]
        return profile.model_copy(update={"dtype": self.precision or profile.dtype, "placement": self.placement})


class Model(Output):
    """Anything that a request can name as its `model`."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str
    base_model: str
    context_length: int
    hardware_profile: str
    prices: dict[str, int] = Field(description="Each meter's rate, in micro-dollars per million units.")
    tools: bool = Field(False, description="Whether requests may offer it tools.")
    thinking: bool = Field(False, description="Whether it reasons before it answers.")


class Adapter(Output):
    id: str
    object: Literal["adapter"] = "adapter"
    created_at: int
    model: str = Field(description="The name to call it by.")
    base_model: str
    job_id: str | None
    step: int | None
    rank: int
    bytes: int
    thinking: bool = False
