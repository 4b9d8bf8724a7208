"""What a training pool's sampler is given to do."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from tunery.schemas import pool_operations as wire
from tunery.training_pool.meter import Account

_SEED_STRIDE = 0x9E3779B97F4A7C15  # large and odd, so that prompts with neighbouring seeds have no row's seed in common


@dataclass(frozen=True)
class Row:
    """One answer to sample."""

    prompt: wire.Prompt
    max_tokens: int
    seed: int | None  # the seed of this row alone, if its prompt has a seed


@dataclass(frozen=True, eq=False)
class Sampling:
    """One request for answers. Its two functions may be called from any thread."""

    request: wire.Sample
    rows: list[Row]
    account: Account  # what its time is metered to
    abandoned: threading.Event  # once this is set, it is also set for all the adapter's earlier samplings
    answer: Callable[[int, wire.Answer], None]  # takes a row's index and its answer, as soon as that row ends
    end: Callable[[Exception | None], None]  # called once, when every row has its answer, or with what went wrong


def rows_of(request: wire.Sample) -> list[Row]:
    """Return a row for each answer that a request asks for, in the order of its prompts."""
    return [
        Row(
            prompt,
            min(request.max_tokens, prompt.max_tokens or request.max_tokens),
            None if prompt.seed is None else (prompt.seed + index * _SEED_STRIDE) % 2**63,
        )
        for prompt in request.prompts
        for index in range(prompt.count)
    ]
