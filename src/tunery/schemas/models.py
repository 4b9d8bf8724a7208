"""Base models, the adapters trained on them, and the names by which both are called."""

from typing import Literal

from pydantic import Field

from tunery.schemas.base import Input, Name, Output

MAX_RANK = 64
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)


class HardwareProfile(Input):
    device: Literal["cpu", "cuda"]
    dtype: Literal["float32", "bfloat16"]
    sampling_tokens: int = Field(description="Most tokens held in the key-value cache at once.")
    training_tokens: int = Field(description="Most tokens in one backward pass, unless one sample is longer.")
    activation_checkpointing: bool


HARDWARE_PROFILES = {
    "cpu": HardwareProfile(
        device="cpu", dtype="float32", sampling_tokens=65_536, training_tokens=1024, activation_checkpointing=False
    ),
    "gpu": HardwareProfile(
        device="cuda", dtype="bfloat16", sampling_tokens=65_536, training_tokens=4096, activation_checkpointing=True
    ),
}


class Prices(Input):
    """Each meter's rate, in micro-dollars per million units."""

    input_tokens: int = Field(ge=0, lt=2**63)
    output_tokens: int = Field(ge=0, lt=2**63)
    training_seconds: int = Field(ge=0, lt=2**63)


class CatalogEntry(Input):
    """A base model that the operator offers."""

    id: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._/-]*$", max_length=200)
    source: Name = Field(description="A Hugging Face id, or the absolute path of a folder.")
    revision: Name | None = Field(None, description="The commit, for a Hugging Face id.")
    context_length: int = Field(ge=16, le=65_536)
    hardware_profile: Literal["cpu", "gpu"] = "cpu"
    learning_rate: float = Field(1e-4, gt=0, le=1, description="The default for jobs.")
    prices: Prices

    @property
    def hardware(self) -> HardwareProfile:
        return HARDWARE_PROFILES[self.hardware_profile]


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
