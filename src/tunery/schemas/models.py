"""Base models, the hardware that they run on, and the LoRA adapters that are trained on them."""

from typing import Annotated, Literal, Self

from pydantic import Field

from tunery.schemas.base import Input, Name, Output

MAX_RANK = 64
MAX_CONTEXT = 65_536
MAX_SAMPLED_ROWS = 256  # the most sequences that a job samples in one batch
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
MODEL_SUFFIXES = ("json", "safetensors", "txt", "jinja", "model")
MODEL_FILE = rf"^[A-Za-z0-9][A-Za-z0-9._-]{{0,80}}\.({'|'.join(MODEL_SUFFIXES)})$"


ProfileName = Literal["cpu", "gpu"]  # the keys of `HARDWARE_PROFILES`
Precision = Literal["float32", "bfloat16", "float16"]
Rate = Annotated[int, Field(ge=0, lt=2**63)]  # micro-dollars per million units
BaseModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._/-]*$", max_length=200)]


def tensor_names(layer: str) -> tuple[str, str]:
    """Return PEFT's names for a layer's two LoRA matrices: A, which projects down to the rank, and B, back up."""
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


class HardwareProfile(Input):
    """The device, the precision and the batch sizes with which a workload runs a model."""

    device: Literal["cpu", "cuda"]
    dtype: Precision
    sampling_tokens: int = Field(description="The most tokens that the KV cache holds at once.")
    training_tokens: int = Field(description="The most tokens in one backward pass, unless a single sample is longer.")
    activation_checkpointing: bool
    recompute_above: int = Field(
        0, description="The fused forward pass uses activation checkpointing only above this many tokens."
    )
    largest_pass: int | None = Field(
        None, description="The most tokens in a pass that holds the answers to one long prompt."
    )
    placement: str | None = Field(
        None, description="The placement to run on, in a cluster. The default is the one named `cpu` or `gpu`."
    )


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
        default_factory=lambda prices: prices.get("training_seconds", 0),
        description="The rate for each replica. The default is the training rate, since the hardware is the same.",
    )


class CatalogEntry(Input):
    """A base model that the operator offers."""

    id: BaseModelName
    source: Name = Field(description="A Hugging Face id, the absolute path of a folder, or `s3://bucket/prefix`.")
    revision: Name | None = Field(
        None, description="The Hugging Face commit, or for a folder or S3 a hash of the files."
    )
    context_length: int = Field(ge=16, le=MAX_CONTEXT)
    hardware_profile: ProfileName = "cpu"
    learning_rate: float = Field(1e-4, gt=0, le=1, description="The default learning rate for jobs.")
    prices: Prices
    chat_template: str | None = Field(
        None, min_length=1, max_length=100_000, description="A chat template to use in place of the model's own."
    )
    tool_parser: Literal["hermes"] | None = Field(
        None, description="The format of the model's tool calls. If null, requests with tools are refused."
    )
    thinking: Literal["never", "optional", "always", "unprompted"] = Field(
        "never",
        description="When the model reasons before it answers. optional: its chat template has a switch. "
        "always: the template opens every answer with `<think>`. unprompted: the model decides.",
    )
    opens_thinking: bool = Field(
        False, description="Whether the chat template ends a prompt with `<think>` when thinking is on."
    )
    precision: Precision | None = Field(None, description="A precision to use in place of the hardware profile's.")
    placement: Name | None = Field(
        None, description="In a cluster, a placement to use in place of the hardware profile's."
    )

    def in_precision(self, precision: Precision | None) -> Self:
        """Return a copy of the entry in a deployment's precision, or the entry itself if `precision` is None."""
        return self.model_copy(update={"precision": precision}) if precision else self

    @property
    def vllm_takes_adapters(self) -> bool:
        """Whether vLLM can apply adapters to this model. Its LoRA kernels for CUDA work only in 16 bits."""
        return self.hardware.device == "cpu" or self.hardware.dtype != "float32"

    @property
    def hardware(self) -> HardwareProfile:
        """The model's hardware profile, with the entry's own precision and placement applied."""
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
    tools: bool = Field(False, description="Whether requests may offer tools to the model.")
    thinking: bool = Field(False, description="Whether the model reasons before it answers.")
    cannot_serve: str | None = Field(
        None, description="Why this installation refuses every request to the model, or null if it can serve it."
    )
    cannot_train: str | None = Field(
        None, description="Why this installation refuses every job on the model, or null if it can train it."
    )


class Adapter(Output):
    """The LoRA weights behind a fine-tuned model, a checkpoint or an imported model."""

    id: str
    object: Literal["adapter"] = "adapter"
    created_at: int
    model: str = Field(description="The model name by which to call the adapter.")
    base_model: str
    job_id: str | None
    step: int | None
    rank: int
    bytes: int
    thinking: bool = False
