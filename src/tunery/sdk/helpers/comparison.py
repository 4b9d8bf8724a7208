"""Compares a deployment with the shared pool: the latency that a client sees, and the price."""

import math
import time
from dataclasses import dataclass, field, replace

from tunery.schemas.deployments import Comparison, Deployment, Latency
from tunery.sdk.chat import ChatOptions, Messages, chat_request, streamed_chunk
from tunery.sdk.deployments import get_deployment
from tunery.sdk.errors import TuneryError
from tunery.sdk.models import get_model
from tunery.sdk.transport.plans import Plan

PROMPT = "Tell me, step by step, how a parcel gets from a shop to my door."
_USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


def compare_deployment(
    deployment: Deployment | str, messages: Messages = PROMPT, *, requests: int = 20, max_tokens: int = 32
) -> Plan[Comparison]:
    """Measure a deployment's latency and price against those of the same model on the shared pool.

    After one warm-up request each, the two sides take turns to stream the same greedy request, `requests` times each.
    All these requests are billed as usual.
    """
    merged = yield from get_deployment(deployment)
    if merged.stop_reason:
        raise TuneryError(f"The deployment is stopped, so it cannot be compared. {merged.stop_reason.message}")
    if merged.status != "ready" or requests < 1:
        raise TuneryError(
            f"A comparison needs at least one request and a ready deployment. The deployment is {merged.status}."
        )
    options = ChatOptions(max_tokens=max_tokens, temperature=0)
    for model in (merged.source_model, merged.model):
        yield from _Timings(model).measure(messages, options)
    shared = _Timings(merged.source_model)
    dedicated = _Timings(merged.model)
    for _ in range(requests):
        yield from shared.measure(messages, options)
        yield from dedicated.measure(messages, options)
    dedicated_rates = (yield from get_model(merged.model)).prices
    shared_rates = (yield from get_model(merged.source_model)).prices
    # Rates are in micro-dollars for a million units.
    micros_per_hour = dedicated_rates["dedicated_seconds"] * 3600 / 1e6
    input_cost = shared.input_tokens * shared_rates["input_tokens"]
    output_cost = shared.output_tokens * shared_rates["output_tokens"]
    micros_per_request = (input_cost + output_cost) / 1e6 / requests
    return Comparison(
        requests=requests,
        shared=shared.latency(),
        merged=dedicated.latency(),
        shared_micros_per_1000_requests=round(1000 * micros_per_request),
        merged_micros_per_replica_hour=round(micros_per_hour),
        break_even_requests_per_hour=math.ceil(micros_per_hour / micros_per_request) if micros_per_request else None,
    )


def percentile(values: list[float], percent: int) -> float | None:
    """Return a percentile by nearest rank, so that it is always a value that was measured."""
    return sorted(values)[math.ceil(percent * len(values) / 100) - 1] if values else None


@dataclass
class _Timings:
    """The latencies and token counts that have been measured for one model."""

    model: str
    first_token_ms: list[float] = field(default_factory=list)
    between_tokens_ms: list[float] = field(default_factory=list)
    input_tokens: int = 0
    output_tokens: int = 0

    def measure(self, messages: Messages, options: ChatOptions) -> Plan[None]:
        """Stream one answer, and record when its tokens arrive.

        Tokens are counted from each chunk's usage, because a token may have no text and a chunk may hold several.
        """
        since = time.perf_counter()
        usage = {"prompt_tokens": 0, "completion_tokens": 0}

        def record(line: str) -> None:
            nonlocal since, usage
            chunk = streamed_chunk(line)
            if chunk.get("model", self.model) != self.model:
                raise TuneryError(
                    f"{chunk['model']} answered in place of {self.model}, so there is nothing to compare."
                )
            latest = chunk.get("usage") or usage
            if new_tokens := latest["completion_tokens"] - usage["completion_tokens"]:
                now = time.perf_counter()
                milliseconds = 1000 * (now - since)
                if usage["completion_tokens"]:
                    self.between_tokens_ms += [milliseconds / new_tokens] * new_tokens
                else:
                    self.first_token_ms.append(milliseconds)
                since = now
                usage = latest

        request = chat_request(self.model, messages, options, stream=True, **_USAGE)
        yield replace(request, on_line=record)
        self.input_tokens += usage["prompt_tokens"]
        self.output_tokens += usage["completion_tokens"]

    def latency(self) -> Latency:
        return Latency(
            model=self.model,
            first_token_p50=percentile(self.first_token_ms, 50),
            first_token_p99=percentile(self.first_token_ms, 99),
            between_tokens_p50=percentile(self.between_tokens_ms, 50),
            between_tokens_p99=percentile(self.between_tokens_ms, 99),
        )
