"""Times a deployment beside the shared pool, as a client sees them, and sets their prices side by side."""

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
    """Stream the same greedy request from each side in turn, after one that warms it. They are billed as usual."""
    merged = yield from get_deployment(deployment)
    if merged.status != "ready" or requests < 1:
        raise TuneryError(f"A comparison needs a request or more, and a ready deployment. This one is {merged.status}.")
    options = ChatOptions(max_tokens=max_tokens, temperature=0)
    for model in (merged.source_model, merged.model):
        yield from _Timings(model).add(messages, options)
    shared, dedicated = _Timings(merged.source_model), _Timings(merged.model)
    for _ in range(requests):
        yield from shared.add(messages, options)
        yield from dedicated.add(messages, options)
    rates = (yield from get_model(merged.model)).prices, (yield from get_model(merged.source_model)).prices
    hourly = rates[0]["dedicated_seconds"] * 3600 / 1e6
    each = (shared.inputs * rates[1]["input_tokens"] + shared.outputs * rates[1]["output_tokens"]) / 1e6 / requests
    return Comparison(
        requests=requests,
        shared=shared.latency(),
        merged=dedicated.latency(),
        shared_micros_per_1000_requests=round(1000 * each),
        merged_micros_per_replica_hour=round(hourly),
        break_even_requests_per_hour=math.ceil(hourly / each) if each else None,
    )


def percentile(values: list[float], percent: int) -> float | None:
    """By nearest rank, so it is always a value that was measured."""
    return sorted(values)[math.ceil(percent * len(values) / 100) - 1] if values else None


@dataclass
class _Timings:
    model: str
    first: list[float] = field(default_factory=list)
    between: list[float] = field(default_factory=list)
    inputs: int = 0
    outputs: int = 0

    def add(self, messages: Messages, options: ChatOptions) -> Plan[None]:
        """Usage says when a token came, since one may have no text and a chunk may hold several."""
        since, usage = time.perf_counter(), {"prompt_tokens": 0, "completion_tokens": 0}

        def note(line: str) -> None:
            nonlocal since, usage
            latest = streamed_chunk(line).get("usage") or usage
            if new := latest["completion_tokens"] - usage["completion_tokens"]:
                milliseconds = 1000 * ((now := time.perf_counter()) - since)
                if usage["completion_tokens"]:
                    self.between += [milliseconds / new] * new
                else:
                    self.first.append(milliseconds)
                since, usage = now, latest

        request = chat_request(self.model, messages, options, stream=True, **_USAGE)
        yield replace(request, on_line=note)
        self.inputs += usage["prompt_tokens"]
        self.outputs += usage["completion_tokens"]

    def latency(self) -> Latency:
        return Latency(
            model=self.model,
            first_token_p50=percentile(self.first, 50),
            first_token_p99=percentile(self.first, 99),
            between_tokens_p50=percentile(self.between, 50),
            between_tokens_p99=percentile(self.between, 99),
        )
