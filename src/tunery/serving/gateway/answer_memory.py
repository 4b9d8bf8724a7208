"""Limits the memory that answers take up in a gateway, from their first token until their clients have read them."""

from collections import Counter

from tunery.accounts.callers import Caller
from tunery.core.errors import ApiError

MB = 1024 * 1024
MAX_BYTES_PER_ANSWER = 64 * MB
# Answers that grow past these limits are ended. New requests are refused from half of them, so that few are.
MAX_BYTES_PER_INFERENCE_KEY = 128 * MB
MAX_BYTES_PER_TENANT = 256 * MB


class AnswerMemory:
    """The bytes that one request's answer takes up. `totals` has those of all answers, by tenant id and by key id."""

    def __init__(self, totals: Counter[str], caller: Caller) -> None:
        self.size = 0
        self._totals = totals
        self._limits = {caller.tenant_id: MAX_BYTES_PER_TENANT}
        if caller.inference_only:
            self._limits[caller.key_id] = MAX_BYTES_PER_INFERENCE_KEY

    def require_room_to_begin(self) -> None:
        for owner, limit in self._limits.items():
            if self._totals[owner] > limit // 2:
                raise _too_much_unread(limit // 2)

    def require_within_limits(self) -> None:
        if self.size > MAX_BYTES_PER_ANSWER:
            message = (
                f"More than {MAX_BYTES_PER_ANSWER // MB} MB of the answer was waiting to be sent. "
                "Stream it and read it as it comes, or ask for fewer choices, tokens or logprobs."
            )
            raise ApiError(400, message, code="answer_too_large")
        for owner, limit in self._limits.items():
            if self._totals[owner] > limit:
                raise _too_much_unread(limit)

    def resize(self, size: int) -> None:
        for owner in self._limits:
            self._totals[owner] += size - self.size
            if not self._totals[owner]:
                del self._totals[owner]
        self.size = size


def _too_much_unread(limit: int) -> ApiError:
    message = f"Your unfinished and unread answers take up more than {limit // MB} MB. Read them, and then try again."
    return ApiError(429, message, code="rate_limit_exceeded", retry_after=1)
