"""Decides when each tenant's sequences are sent to a shared vLLM.

vLLM gives each step to the sequences that it is already running, and never sets one aside for a newcomer, whatever the
newcomer's priority. So no tenant may fill vLLM: what it sends beyond its share waits here instead. In each step a
sequence gets one token and a prompt gets one chunk, so equal shares of those are equal shares of tokens.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from tunery.engine.rooms import Need, Room, whose_turn
from tunery.memory.serving import ADAPTERS_IN_A_BATCH, VllmPlan

BLOCK_TOKENS = 32  # the largest block of KV cache that a shared vLLM uses


@dataclass(frozen=True)
class VllmLimits:
    """The sizes of a shared vLLM, which it is started with and which its queue keeps within."""

    sequences: int
    reserved_sequences: int  # those of `sequences` that are kept for tenants that have few
    step_tokens: int
    chunk_tokens: int  # the most of one prompt that a step prefills, if there is any other sequence
    long_prompt_tokens: int  # a prompt of this length waits for a turn to be prefilled
    long_prefills: int  # how many long prompts may be prefilled at once, besides one for a tenant that has none
    adapter_slots: int


def vllm_limits(plan: VllmPlan | None, max_adapters: int) -> VllmLimits:
    """Return the limits for a GPU, which has a plan, or for a CPU.

    The long prompts and the answers that they let run always leave some of a step for a newcomer. Shorter prompts may
    fill a step, but each ends within four, and vLLM then starts the newcomer first.
    """
    if plan:
        return VllmLimits(
            sequences=plan.sequences,
            reserved_sequences=plan.reserved_sequences,
            step_tokens=plan.batched_tokens,
            chunk_tokens=plan.batched_tokens // 4,
            long_prompt_tokens=plan.batched_tokens,
            long_prefills=3,
            adapter_slots=plan.adapter_slots,
        )
    # vLLM's CPU kernels copy an adapter's weights for every token, so a larger step would gain little.
    return VllmLimits(
        sequences=10,
        reserved_sequences=4,
        step_tokens=24,
        chunk_tokens=8,
        long_prompt_tokens=0,
        long_prefills=1,
        adapter_slots=min(ADAPTERS_IN_A_BATCH, max_adapters) + 1,  # the base model takes one
    )


@dataclass(eq=False)
class Turn:
    """One request to vLLM, from `VllmTurns.add` to `VllmTurns.end`."""

    tenant: str
    adapter: str | None  # what takes one of vLLM's adapter slots
    sequences: int
    long_prefill: bool  # whether its prefill is one of those that the limits count
    after: "Turn | None" = None  # a turn with the same prompt, which will leave it in vLLM's prefix cache
    job: str | None = None  # among one job's waiting turns, those for a lower `step` go first
    step: int = 0
    prefilling: bool = True  # until its first token, or its end
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    priority: int = 0  # for vLLM, which starts the lowest first and, when its KV cache is full, preempts the highest


class VllmTurns:
    """The requests that wait for vLLM or run on it. Each tenant's begin in order of arrival, but see `Turn.job`."""

    def __init__(self, limits: VllmLimits) -> None:
        reserved_slots = 1 if limits.reserved_sequences and limits.adapter_slots > 2 else 0
        self._sequences = Room(limits.sequences - limits.reserved_sequences, limits.reserved_sequences)
        self._prefills = Room(limits.long_prefills, 1)
        self._slots = Room(limits.adapter_slots - reserved_slots, reserved_slots)
        self._running: Counter[tuple[str, str | None]] = Counter()  # by tenant and adapter
        self._waiting: dict[str, list[Turn]] = {}  # by tenant

    def add(self, turns: list[Turn]) -> None:
        """Queue the turns. Each one's `begun` is set when it may be sent."""
        for turn in turns:
            turn.sequences = min(turn.sequences, self._sequences.capacity)  # vLLM itself queues any more
            queue = self._waiting.setdefault(turn.tenant, [])
            queue.insert(_place_in(queue, turn), turn)
        self._begin_turns()

    def prefilled(self, turn: Turn) -> None:
        """Note that vLLM has sent the turn's first token."""
        if turn.prefilling:
            turn.prefilling = False
            self._prefills.add(turn.tenant, -int(turn.long_prefill))
            self._begin_turns()

    def end(self, turns: list[Turn]) -> None:
        """Give back what the turns hold, or take them out of the queue. A turn may be ended more than once."""
        for turn in turns:
            if not turn.sequences:
                continue
            if turn.begun.is_set():
                self._running -= Counter([(turn.tenant, turn.adapter)])
                for room, amount in self._need(turn).items():
                    room.add(turn.tenant, -amount)
            else:
                self._dequeue(turn)
            turn.sequences = 0
            turn.prefilling = False
        self._begin_turns()

    def _begin_turns(self) -> None:
        while True:
            firsts = {tenant: turn for tenant in self._waiting if (turn := self._next_of(tenant))}
            needs = {tenant: self._need(turn) for tenant, turn in firsts.items()}
            tenant = whose_turn(needs)
            if tenant is None:
                return
            turn = firsts[tenant]
            turn.priority = self._sequences.held[tenant]
            for room, amount in needs[tenant].items():
                room.add(tenant, amount)
            self._running[tenant, turn.adapter] += 1
            self._waiting[tenant] = self._waiting.pop(tenant)  # the tenant goes behind the others that hold as little
            self._dequeue(turn)
            turn.begun.set()

    def _next_of(self, tenant: str) -> Turn | None:
        """Return the tenant's oldest turn. One that needs a slot when none is free lets those that need none pass."""
        has_slot = self._slots.fits(tenant, 1)
        oldest: Turn | None = None
        for turn in self._waiting[tenant]:
            if turn.after and turn.after.prefilling:
                continue
            if has_slot or not self._needs_slot(turn):
                return turn
            oldest = oldest or turn
        return oldest

    def _need(self, turn: Turn) -> Need:
        need = {self._sequences: turn.sequences}
        if turn.long_prefill and turn.prefilling:
            need[self._prefills] = 1
        if turn.adapter:
            need[self._slots] = int(self._needs_slot(turn))
        return need

    def _needs_slot(self, turn: Turn) -> bool:
        return bool(turn.adapter) and (turn.tenant, turn.adapter) not in self._running

    def _dequeue(self, turn: Turn) -> None:
        self._waiting[turn.tenant].remove(turn)
        if not self._waiting[turn.tenant]:
            del self._waiting[turn.tenant]


def _place_in(queue: list[Turn], turn: Turn) -> int:
    """Return where a turn joins its tenant's queue: at the end, or before its own job's turns for later steps."""
    place = len(queue)
    if turn.job is None:
        return place
    for index in reversed(range(len(queue))):
        if queue[index].job == turn.job:
            if queue[index].step <= turn.step:
                break
            place = index
    return place
