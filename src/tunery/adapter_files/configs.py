"""Reads PEFT's adapter_config.json."""

import math
from collections.abc import Mapping, Sequence
from typing import IO, Annotated, Any, Literal, TypeVar

from pydantic import ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from tunery.adapter_files.patterns import PatternError, first_matches
from tunery.adapter_files.tensor_files import MAX_JSON_BYTES
from tunery.schemas.base import InvalidInputError, Untrusted, explain
from tunery.schemas.models import ADAPTER_CONFIG, RANK_CEILING

MAX_ALPHA = 1024  # of a plain LoRA, as of a job
EXPERTS_ADVICE = "Adapters on the experts or the router of a mixture of experts are not served. Train only attention."
# PEFT's variants of LoRA are switched on by these keys, and by any `use_*` or `*_config` key.
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "lora_bias", "modules_to_save", "trainable_token_indices")
# EVA only chooses each layer's rank and first values.
_ALLOWED = ("use_rslora", "eva_config")

Rank = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
Alpha = Annotated[float, Field(ge=0, le=1e6, strict=True)]


class SavedConfig(Untrusted):
    """A config that equals a plain LoRA's after conversion. It may have rsLoRA, and a rank and alpha for each layer."""

    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"]
    r: int = Field(ge=1, lt=2**31, strict=True)
    lora_alpha: float = Field(gt=0, le=1e6, strict=True)
    target_modules: list[str] | str
    bias: Literal["none"] = "none"
    # Other initialisations change the base weights, and the adapter would be wrong on the unchanged ones.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True
    use_rslora: bool | None = Field(None, strict=True)
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, Alpha] | None = None

    @model_validator(mode="before")
    @classmethod
    def _no_variant(cls, config: Any) -> Any:
        for name, value in config.items() if isinstance(config, dict) else ():
            if value and name == "target_parameters":
                raise ValueError(f"target_parameters is not supported. {EXPERTS_ADVICE}")
            is_variant = name in _VARIANTS or name.startswith("use_") or name.endswith("_config")
            if value and is_variant and name not in _ALLOWED:
                raise ValueError(f"{name:.80} is not supported")
        return config

    def ranks_and_scales(self, layers: Sequence[Sequence[str]]) -> list[tuple[int, float]]:
        """Return each layer's rank, and the factor on its update. A layer is given as the spellings of its name."""
        ranks = _by_layer("rank_pattern", self.rank_pattern, layers, self.r)
        alphas = _by_layer("alpha_pattern", self.alpha_pattern, layers, self.lora_alpha)
        if 0 in ranks:
            raise InvalidInputError(f"rank_pattern gives {layers[ranks.index(0)][0]} a rank of 0, but it has tensors.")
        return [
            (rank, alpha / (math.sqrt(rank) if self.use_rslora else rank))
            for rank, alpha in zip(ranks, alphas, strict=True)
        ]


class AdapterConfig(SavedConfig):
    """The config of a plain LoRA, which vLLM, the embedded engine and training read alike. No other kind is stored."""

    r: int = Field(ge=1, le=RANK_CEILING, strict=True)
    lora_alpha: float = Field(ge=1, le=MAX_ALPHA, strict=True, multiple_of=1)

    @field_validator("use_rslora", "rank_pattern", "alpha_pattern")
    @classmethod
    def _unused(cls, value: Any, info: ValidationInfo) -> Any:
        if value:
            raise ValueError(f"{info.field_name} is not supported")
        return value


Value = TypeVar("Value")
Config = TypeVar("Config", bound=SavedConfig)


def read_config(file: IO[bytes], kind: type[Config]) -> Config:
    """Parse the file, or raise InvalidInputError if it is not a config of this kind."""
    text = file.read(MAX_JSON_BYTES + 1)
    if len(text) > MAX_JSON_BYTES:
        raise InvalidInputError(f"{ADAPTER_CONFIG} is larger than {MAX_JSON_BYTES // 2**20} MB.")
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        raise InvalidInputError(f"{ADAPTER_CONFIG} cannot be used: {explain(error.errors())}") from None


def is_plain(config: SavedConfig) -> bool:
    try:
        AdapterConfig.model_validate(config.model_dump())
    except ValidationError:
        return False
    return True


def _by_layer(
    name: str, pattern: Mapping[str, Value] | None, layers: Sequence[Sequence[str]], default: Value
) -> list[Value]:
    try:
        return first_matches(pattern or {}, layers, default)
    except PatternError as error:
        raise InvalidInputError(f"The {name} in {ADAPTER_CONFIG} cannot be used. {error}") from None
