"""Whatever one tenant has asked of the embedded engine, another's short request starts at once, in short steps."""

import pytest
from transformers import AutoModelForCausalLM

from tests.engine.embedded.test_scheduler import PROMPT, Harness, assert_like
from tunery.engine.embedded import scheduler, steps
from tunery.engine.embedded.prefix_cache import CacheOwner, PrefixCache
from tunery.engine.embedded.steps import StepSize, share
from tunery.engine.linear import Lora

SIZE = StepSize(most=64, least_share=8)


@pytest.fixture
def harness(tiny_entry, monkeypatch):
    """An engine whose answers never end early. Its `passes` lists each forward pass's segments."""
    monkeypatch.setitem(steps.STEP_SIZES, "cpu", SIZE)
    harness = Harness(tiny_entry, cache_tokens=800)
    object.__setattr__(harness.model, "end_ids", frozenset())
    harness.passes = []
    forward = harness.batcher.forward
    harness.batcher.forward = lambda segments: harness.passes.append(segments) or forward(segments)
    return harness


def tokens_in(segments):
    return sum(len(segment.token_ids) for segment in segments)


def long_prompts(harness):
    for number in range(10):
        harness.submit([number] * 390, max_tokens=1, n=16)


def every_slot(harness):
    for number in range(256):
        harness.submit([number % 50], max_tokens=300)


def a_full_cache(harness):
    for number in range(4):
        harness.submit([number] * 190, max_tokens=300, n=16)


def many_adapters(harness):
    for _ in range(64):
        harness.submit([1], Lora(), max_tokens=300)


@pytest.mark.parametrize("load", [long_prompts, every_slot, a_full_cache, many_adapters])
def test_a_short_request_takes_no_more_steps_beside_another_tenants_load(harness, load):
    load(harness)
    for _ in range(20):
        harness.scheduler.step()
    quiet, _ = harness.submit(PROMPT[:20], max_tokens=4, tenant="quiet")
    for _ in range(4):
        harness.scheduler.step()
    assert quiet.done
    assert max(map(tokens_in, harness.passes)) <= SIZE.most
    assert all(1 < tokens_in(segments) <= 1 + SIZE.least_share for segments in harness.passes[-3:])


def test_sampling_counts_as_work_from_the_first_token(harness):
    generations = [harness.submit([number], max_tokens=9, n=16, temperature=1, top_p=0.9)[0] for number in range(40)]
    harness.scheduler.step()
    assert sum(each.answer_tokens for each in generations) == 4  # each takes 17 of a step's 64 units


def test_loading_adapters_waits_for_its_share_of_the_time_only_beside_another_tenant(harness, monkeypatch):
    monkeypatch.setattr(scheduler, "CHORE_SHARE", 1e-12)
    harness.submit([1], max_tokens=300)
    quiet, _ = harness.submit([2], max_tokens=4, tenant="quiet")
    loads = [harness.scheduler.between_steps(list, slow=True) for _ in range(3)]
    while not quiet.done:
        harness.scheduler.step()
    assert [load.done() for load in loads] == [True, False, False]
    for _ in range(2):
        harness.scheduler.step()
    assert all(load.done() for load in loads)


def test_busy_tenants_get_equal_tokens_however_many_requests_they_have_and_whenever_they_came(harness):
    early = [harness.submit([number] * 150, max_tokens=1)[0] for number in range(3)]
    for _ in range(2):
        harness.scheduler.step()
    head_start = sum(generation.prefilled_tokens for generation in early)
    late, _ = harness.submit([9] * 300, tenant="late")
    for _ in range(6):
        harness.scheduler.step()
    assert head_start > 1.8 * SIZE.most
    assert sum(each.prefilled_tokens for each in early) - head_start == pytest.approx(late.prefilled_tokens, rel=0.1)


def test_choices_that_are_decoded_over_several_steps_share_their_prompt_and_match_transformers(harness, tiny_entry):
    many = harness.submit(PROMPT, n=16, max_tokens=3, temperature=1)
    one = harness.submit(PROMPT[:5], max_tokens=12, tenant="quiet")
    while not many[1]:
        harness.scheduler.step()
    assert many[0].held_tokens == len(PROMPT) + 16
    harness.drain()
    assert max(map(len, harness.passes[:12])) < 16
    plain = AutoModelForCausalLM.from_pretrained(tiny_entry.source)
    assert_like(plain, *many)
    assert_like(plain, *one)


def test_one_tenants_prompts_do_not_push_anothers_out_of_the_prefix_cache(harness):
    prefixes = PrefixCache(200)
    cache = harness.batcher.new_cache()
    cache.reserve(40)
    quiet = CacheOwner("quiet", "salt", 0)
    prefixes.store(quiet, PROMPT, cache)
    for key in range(10):
        prefixes.store(CacheOwner("noisy", f"salt {key}", 0), PROMPT, cache)
    assert prefixes.restore(quiet, PROMPT)
    assert [key for key in range(10) if prefixes.restore(CacheOwner("noisy", f"salt {key}", 0), PROMPT)] == [6, 7, 8, 9]


@pytest.mark.parametrize(
    ("demands", "expected"), [([1000], 64), ([1000, 1000], 32), ([1000, 20], 20), ([1000, 2], 8), ([2] * 16, 4)]
)
def test_a_tenants_share_of_a_step(demands, expected):
    assert share(demands, SIZE) == expected
