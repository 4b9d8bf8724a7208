"""Limits the work that one tenant's requests give a shared engine before their first token.

That work is rendering and tokenising prompts, and building grammars. An engine does it on a few threads that all
tenants share, cannot stop it when a client leaves, and does it even for a prompt that it then refuses.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from tunery.schemas.inference import ChatRequest, InferenceRequest

# How much of this work a tenant may have in a pool at once. A request that needs more goes alone.
MAX_MILLISECONDS = 200
# A request's share stays taken for this many times its work after its first token, which leaves time for others.
REST_FACTOR = 3
CHARACTERS_A_MILLISECOND = 2000
MESSAGES_A_MILLISECOND = 20


def estimate_milliseconds(
    request: InferenceRequest, grammar_seconds: float, splits_choices: bool = False, render_seconds: float = 0
) -> int:
    """Return about how long an engine's processor needs to prepare a request.

    A replica that `splits_choices` renders a prompt for each choice, and once more to check it if there are several.
    `render_seconds` is what a slow chat template adds to each rendering.
    """
    messages = 0
    if isinstance(request, ChatRequest):
        messages = sum(1 + len(message.tool_calls or []) for message in request.messages)
    sizes = request.prompt_sizes
    prompts = sum(sizes) / CHARACTERS_A_MILLISECOND + messages / MESSAGES_A_MILLISECOND + 1000 * render_seconds
    if splits_choices:
        prompts *= request.n + (len(sizes) > 1)
    return int(prompts + 1000 * grammar_seconds)


@dataclass
class _Share:
    """The work that one tenant has in one pool, and the line of its requests that wait to add theirs."""

    milliseconds: int = 0
    line: asyncio.Lock = field(default_factory=asyncio.Lock)
    freed: asyncio.Event = field(default_factory=asyncio.Event)


class PreparationLimiter:
    """Makes a tenant's requests wait, in order of arrival, while its earlier ones are being prepared."""

    def __init__(self) -> None:
        self._shares: WeakValueDictionary[tuple[str, str], _Share] = WeakValueDictionary()

    async def enter(self, tenant_id: str, pool_id: str, milliseconds: int) -> Callable[[], object]:
        """Wait until there is room for the work. Return what to call, once, when the engine has done it."""
        share = self._shares.setdefault((tenant_id, pool_id), _Share())
        async with share.line:
            while share.milliseconds and share.milliseconds + milliseconds > MAX_MILLISECONDS:
                share.freed.clear()
                await share.freed.wait()
        share.milliseconds += milliseconds

        def free() -> None:
            share.milliseconds -= milliseconds
            share.freed.set()

        return lambda: asyncio.get_running_loop().call_later(REST_FACTOR * milliseconds / 1000, free)
