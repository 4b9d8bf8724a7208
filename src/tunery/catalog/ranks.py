"""Holds jobs, imports and shared pools to the highest LoRA rank that the operator allows."""

from tunery.core.errors import ApiError
from tunery.core.settings import Settings
from tunery.schemas.attempts import RANK_TOO_HIGH


def require_rank(settings: Settings, rank: int, param: str = "lora_rank") -> None:
    """Raise 400 if the rank is too high. `param` names the field of the request that the rank comes from."""
    if rank > settings.max_lora_rank:
        message = (
            f"{param}: the rank is {rank}, and the highest that this installation allows is {settings.max_lora_rank}. "
            "The operator sets that with TUNERY_MAX_LORA_RANK."
        )
        raise ApiError(400, message, param, RANK_TOO_HIGH)
