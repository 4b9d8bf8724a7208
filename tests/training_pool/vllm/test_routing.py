"""Which of a replica's vLLM servers gets each answer."""

from tunery.training_pool.vllm.routing import Router, prefix_hashes

SYSTEM = list(range(200))


def route(router, prompts, loads, capacity=128):
    chosen = []
    for prompt in prompts:
        chosen.append(router.choose(prefix_hashes(prompt), loads, capacity))
        loads[chosen[-1]] += 1
    return chosen


def test_a_prompts_answers_stay_together_and_prompts_are_spread_despite_a_common_beginning():
    router, loads = Router(4), [0] * 4
    groups = [route(router, [SYSTEM + [question] * 64] * 8, loads) for question in range(8)]
    assert all(len(set(group)) == 1 for group in groups[:4])
    assert all(len(set(group)) <= 2 for group in groups)
    assert min(loads) >= 8 and max(loads) <= 24


def test_an_episodes_next_turn_goes_where_its_last_one_went():
    router = Router(3)
    first_turns = [[episode] * 40 for episode in range(9)]
    servers = route(router, first_turns, [0] * 3)
    assert len(set(servers)) == 3
    next_turns = [[*prompt, *SYSTEM] for prompt in reversed(first_turns)]
    assert route(router, next_turns, [2, 0, 1]) == servers[::-1]


def test_one_prompt_with_many_answers_fills_every_server_and_overfills_none():
    loads = [0] * 3
    route(Router(3), [SYSTEM] * 30, loads, capacity=10)
    assert loads == [10] * 3


def test_prompts_too_short_to_cache_are_spread_by_load_alone():
    assert route(Router(2), [[1, 2, 3]] * 4, [1, 0]) == [1, 0, 1, 0]
