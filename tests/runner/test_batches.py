from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tunery.runner.batches import interleave


@given(weights=st.lists(st.sampled_from([0.001, 0.1, 1, 1.5, 3, 1000]), min_size=1, max_size=8), size=st.integers(1, 9))
def test_steps_taken_apart_follow_on_and_keep_to_the_weights(weights, size):
    turns = [turn for step in range(1, 9) for turn in interleave(weights, size, step)]
    assert turns == interleave(weights, 8 * size, 1)
    for task, count in Counter(task for task, _ in turns).items():
        assert [place for each, place in turns if each == task] == list(range(count))
        assert abs(count - len(turns) * weights[task] / sum(weights)) <= len(weights) / 2


def test_tasks_alternate_within_a_step_however_late():
    assert [task for task, _ in interleave([2, 1], 6, 100_000)] == [0, 1, 0, 0, 1, 0]
