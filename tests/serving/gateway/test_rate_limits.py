import pytest

from tunery.accounts.callers import RateLimit
from tunery.core.errors import ApiError
from tunery.serving.gateway.rate_limits import RateLimiter


class Clock:
    now = 5000.0

    def __call__(self):
        return self.now


def retry_after(limiter, limits):
    with pytest.raises(ApiError) as refusal:
        limiter.admit(limits)
    return refusal.value.retry_after


def test_a_minutes_requests_pass_at_once_and_then_evenly():
    limiter, limits = RateLimiter(clock := Clock()), [RateLimit("org-a", "requests", 1000)]
    for _ in range(1000):
        limiter.admit(limits)
    assert retry_after(limiter, limits) == 1
    for _ in range(2000):
        clock.now += 0.06
        limiter.admit(limits)
    assert retry_after(limiter, limits) == 1


def test_a_token_debt_is_waited_out_and_refusals_use_up_nothing():
    limiter = RateLimiter(clock := Clock())
    limits = [RateLimit("org-a", "requests", 2), RateLimit("key-a", "tokens", 60)]
    limiter.admit(limits)
    limiter.spend(limits, "tokens", 200)
    assert [retry_after(limiter, limits) for _ in range(5)] == [141] * 5
    limiter.admit(limits[:1])
    clock.now += 140
    assert retry_after(limiter, limits) == 1
    clock.now += 1
    limiter.admit(limits)
