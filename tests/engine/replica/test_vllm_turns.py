"""One tenant never fills a shared vLLM's sequences, steps or adapter slots. `contract/test_turns.py` runs vLLM."""

import asyncio

import pytest

from tests.engine.replica.test_adapters import agent
from tunery.catalog.shipped import DIMENSIONS, SHIPPED
from tunery.engine.replica import adapters
from tunery.engine.replica.vllm_turns import Turn, VllmLimits, VllmTurns, vllm_limits
from tunery.memory.budget import Capacity
from tunery.memory.footprints import GIB
from tunery.memory.serving import plan_vllm

(QWEN,) = (entry for entry in SHIPPED if entry.id == "Qwen/Qwen3-4B")
CPU = vllm_limits(None, 32)
GPU = vllm_limits(plan_vllm(QWEN, DIMENSIONS[QWEN.source], Capacity(30 * GIB), 32), 32)


def begun(turns):
    return [turn for turn in turns if turn.begun.is_set()]


@pytest.mark.parametrize("limits", [CPU, GPU])
@pytest.mark.parametrize("long_prefill", [False, True])
@pytest.mark.parametrize("adapter_count", [1, 100])
def test_a_newcomer_starts_at_once_and_vllm_has_room_for_it(limits, long_prefill, adapter_count):
    queue = VllmTurns(limits)
    noisy = [Turn("noisy", f"adapter-{number % adapter_count}", 1, long_prefill) for number in range(256)]
    queue.add(noisy)
    for turn in noisy[:3]:
        queue.prefilled(turn)
    quiet = Turn("quiet", "own", 1, long_prefill=True)
    queue.add([quiet])
    running = begun([*noisy, quiet])
    assert quiet in running
    assert quiet.priority == 0 < running[-2].priority
    assert len(running) <= limits.sequences
    assert len({turn.adapter for turn in running}) <= limits.adapter_slots
    others = [limits.chunk_tokens if turn.long_prefill and turn.prefilling else 1 for turn in running[:-1]]
    assert sum(others) + limits.chunk_tokens / 2 <= limits.step_tokens


def test_a_tenant_that_is_alone_on_a_gpu_gets_as_many_sequences_as_a_deployment():
    queue = VllmTurns(GPU)
    turns = [Turn("alone", "own", 1, False) for _ in range(100)]
    queue.add(turns)
    assert len(begun(turns)) == plan_vllm(QWEN, DIMENSIONS[QWEN.source], Capacity(30 * GIB), 0).sequences


def test_freed_sequences_go_to_the_tenant_that_has_fewer_until_the_two_are_even():
    queue = VllmTurns(GPU)
    early = [Turn("early", None, 1, False) for _ in range(100)]
    late = [Turn("late", None, 1, False) for _ in range(100)]
    queue.add(early)
    queue.add(late)
    for turn in early[:48]:
        queue.end([turn])
    assert (len(begun(early[48:])), len(begun(late))) == (32, 32)


def test_a_prompts_other_choices_wait_for_its_prefill_and_then_go_before_later_requests():
    queue = VllmTurns(GPU)
    first = Turn("a", None, 1, True)
    others = [Turn("a", None, 1, True, after=first) for _ in range(2)]
    later = [Turn("a", None, 1, True) for _ in range(3)]
    queue.add([first, *others, *later])
    assert begun(others + later) == later[:2]
    queue.prefilled(first)
    assert begun(others + later) == [others[0], *later[:2]]


def test_turns_that_are_abandoned_at_any_stage_leave_nothing_held():
    queue = VllmTurns(CPU)
    turns = [Turn("a", f"adapter-{number}", 1, True) for number in range(5)]
    queue.add(turns)
    queue.prefilled(turns[0])
    queue.end(turns[:1])
    queue.end(turns)
    whole_engine = Turn("b", "own", 16, True)
    queue.add([whole_engine])
    assert begun([*turns[2:], whole_engine]) == [whole_engine]


@pytest.mark.parametrize(("idle_seconds", "stays"), [(300, True), (0, False)])
def test_a_tenants_many_adapters_evict_each_other_unless_anothers_is_idle(idle_seconds, stays, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(adapters, "IDLE_SECONDS", idle_seconds)

    async def check():
        async with agent() as staged:
            await staged.put("own", "quiet")
            for number in range(12):
                await staged.put(f"adapter-{number}")
            assert ("own" in staged.attempt.adapters) == stays
            assert len(staged.attempt.adapters) == 8
            await staged.adapters.use("adapter-0", "noisy")
            assert "adapter-0" in staged.attempt.adapters

    asyncio.run(check())


def test_a_jobs_earlier_step_passes_its_later_ones_and_no_other_jobs():
    queue = VllmTurns(VllmLimits(1, 0, 0, 0, 0, 0, adapter_slots=1))
    order = [("a", 5), ("b", 9), ("a", 6), ("b", 9), ("a", 5), ("b", 10), ("a", 7)]
    turns = [Turn("tenant", None, 1, long_prefill=False, job=job, step=step) for job, step in order]
    queue.add(turns)
    begun_in_order = []
    for _ in turns:
        (turn,) = (turn for turn in begun(turns) if turn not in begun_in_order)
        begun_in_order.append(turn)
        queue.end([turn])
    assert [turns.index(turn) for turn in begun_in_order] == [0, 1, 4, 2, 3, 5, 6]
