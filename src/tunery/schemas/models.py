"""Base models, the hardware that they run on, and the LoRA adapters that are trained on them."""

from typing import Annotated, Final, Literal, Self

from pydantic import Field

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.job_options import option

Layers = Literal["all", "attention", "mlp"]  # which of a model's layers a new adapter changes
MAX_RANK = 64  # the highest LoRA rank, unless the operator sets another
RANK_CEILING = 256  # the highest that the operator can set
MAX_CONTEXT = 65_536
MAX_SAMPLED_ROWS = 256  # the most sequences that a job samples in one batch
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
MODEL_SUFFIXES = ("json", "safetensors", "txt", "jinja", "model")
MODEL_FILE = rf"^[A-Za-z0-9][A-Za-z0-9._-]{{0,80}}\.({'|'.join(MODEL_SUFFIXES)})$"


ProfileName = Literal["cpu", "gpu"]  # the keys of `HARDWARE_PROFILES`
Precision = Literal["float32", "bfloat16", "float16"]
BaseBits = Literal[4, 8, 16]
FULL_BITS: Final = 16  # as `BaseBits`, this leaves the weights in the model's precision, even if that is float32
QuantisationMethod = Literal["fp8", "awq", "gptq", "mxfp4", "compressed-tensors"]
Rate = Annotated[int, Field(ge=0, lt=2**63)]  # micro-dollars per million units
BaseModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._/-]*$", max_length=200)]


def tensor_names(layer: str) -> tuple[str, str]:
    """Return PEFT's names for a layer's two LoRA matrices: A, which projects down to the rank, and B, back up."""
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


def max_adapter_bytes(max_rank: int) -> int:
    """Return the most bytes that an imported adapter may have: 2 GiB, and more in proportion to a raised rank."""
    return 2**31 * max(max_rank, MAX_RANK) // MAX_RANK


class HardwareProfile(Input):
    """The device, the precision and the batch sizes with which a workload runs a model."""

    device: Literal["cpu", "cuda"]
    dtype: Precision
    sampling_tokens: int = Field(description="The most tokens that the KV cache holds at once.")
    training_tokens: int = Field(description="The most tokens in one backward pass, unless a single sample is longer.")
    activation_checkpointing: bool
    recompute_above: int = Field(0, description="A pass uses activation checkpointing only above this many tokens.")
    largest_pass: int | None = Field(
        None, description="The most tokens in a pass that holds the answers to one long prompt."
    )
    placement: str | None = Field(
        None, description="The placement to run on, in a cluster. The default is the one named `cpu` or `gpu`."
    )
    base_bits: BaseBits = Field(FULL_BITS, description="A job's hyperparameter of the same name.")

    @property
    def quantises(self) -> bool:
        """Whether the decoder layers' weights are quantised as they are loaded."""
        return self.base_bits != FULL_BITS

    def with_base_bits(self, bits: BaseBits) -> Self:
        return self.model_copy(update={"base_bits": bits})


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
    training_seconds: Rate = Field(description="The rate for each GPU of a training pool's replica.")
    dedicated_seconds: Rate = Field(
        default_factory=lambda prices: prices.get("training_seconds", 0),
        description="The rate for each replica, whatever its GPUs. The default is the training rate.",
    )


class Quantisation(Input):
    """How a checkpoint's weights are quantised."""

    method: QuantisationMethod
    weight_bytes: int = Field(gt=0, description="The size of the text model's tensors in the checkpoint's files.")

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """The precisions in which vLLM can compute with these weights."""
        return ("bfloat16",) if self.method == "mxfp4" else ("bfloat16", "float16")


class ServingWeights(Input):
    """A quantised copy of a base model, which vLLM serves in place of the weights that jobs train on."""

    source: Name
    revision: Name | None = None
    quantisation: Quantisation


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
        None, description="`hermes` if the model has no `chat_format`, and writes tool calls as Hermes does."
    )
    chat_format: Name | None = option(
        None,
        example="gemma4",
        description="How the model writes tool calls and reasoning, if not as Hermes does. "
        "If this and `tool_parser` are both null, requests with tools are refused.",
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
    quantisation: Quantisation | None = option(
        None,
        example={"method": "mxfp4", "weight_bytes": 13_761_264_768},
        description="Set if `source` is itself quantised. Jobs then train on its dequantised weights.",
    )
    serving_weights: ServingWeights | None = option(
        None,
        example={"source": "Qwen/Qwen3-8B-AWQ", "quantisation": {"method": "awq", "weight_bytes": 6_100_000_000}},
        description="Quantised weights for vLLM to serve in place of those in `source`.",
    )

    def in_precision(self, precision: Precision | None) -> Self:
        """Return a copy of the entry in a deployment's precision, or the entry itself if `precision` is None.

        The copy has no serving weights if they cannot run in that precision.
        """
        if not precision:
            return self
        entry = self.model_copy(update={"precision": precision})
        if self.serving_weights and precision not in self.serving_weights.quantisation.precisions:
            return entry.without_serving_weights()
        return entry

    def merged(self, precision: Precision | None) -> Self:
        """Return the entry as it is once an adapter is merged into it, in a deployment's precision.

        Quantising a merged layer would round the update away, so a merged model is unquantised. The exception is MXFP4,
        which only experts have. No job trains those, so they stay as they are wherever vLLM can run them.
        """
        entry = self.without_serving_weights().in_precision(precision)
        keeps_experts = self.quantisation and self.quantisation.method == "mxfp4" and entry.vllm_runs_source
        return entry if keeps_experts else entry.model_copy(update={"quantisation": None})

    def without_serving_weights(self) -> Self:
        return self.model_copy(update={"serving_weights": None})

    @property
    def checkpoints(self) -> list["CatalogEntry | ServingWeights"]:
        """Whatever in the entry has a `source` and a `revision`, and so has files to fetch and to keep."""
        return [self, self.serving_weights] if self.serving_weights else [self]

    @property
    def served(self) -> "CatalogEntry | ServingWeights":
        """The one of the `checkpoints` whose weights a replica's vLLM loads."""
        return self.serving_weights or self

    @property
    def vllm_runs_source(self) -> bool:
        """Whether vLLM can compute with the weights in `source`, in the entry's precision."""
        return not self.quantisation or self.hardware.dtype in self.quantisation.precisions

    @property
    def takes_tools(self) -> bool:
        return bool(self.tool_parser or self.chat_format)

    @property
    def vllm_takes_adapters(self) -> bool:
        """Whether vLLM can apply adapters to this model. Its LoRA kernels for CUDA work only in 16 bits."""
        return self.vllm_runs_source and (self.hardware.device == "cpu" or self.hardware.dtype != "float32")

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
    quantisation: str | None = Field(
        None, description="The method by which the weights that answer are quantised, or null if they are not."
    )
    cannot_serve: str | None = Field(
        None, description="Why this installation refuses every request to the model, or null if it can serve it."
    )
    cannot_train: str | None = Field(
        None, description="Why this installation refuses every job on the model, or null if it can train it."
    )
    max_lora_rank: int = Field(MAX_RANK, description="The highest rank that a job or an imported adapter may have.")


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
    notes: list[str] = Field([], description="In the reply to an import, what was changed to make it a plain LoRA.")
