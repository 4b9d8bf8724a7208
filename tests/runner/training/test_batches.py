from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunery.runner.training.batches import batch_indices, interleave


@given(weights=st.lists(st.sampled_from([0.001, 0.1, 1, 1.5, 3, 1000]), min_size=1, max_size=8), size=st.integers(1, 9))
def test_steps_taken_apart_follow_on_and_keep_to_the_weights(weights, size):
    turns = [turn for step in range(1, 9) for turn in interleave(weights, size, step)]
    assert turns == interleave(weights, 8 * size, 1)
    for task, count in Counter(task for task, _ in turns).items():
        assert [place for each, place in turns if each == task] == list(range(count))
        assert abs(count - len(turns) * weights[task] / sum(weights)) <= len(weights) / 2


def test_tasks_alternate_within_a_step_however_late():
    assert [task for task, _ in interleave([2, 1], 6, 100_000)] == [0, 1, 0, 0, 1, 0]


@pytest.mark.parametrize(("rows", "batch_size"), [(1, 4), (3, 8), (10, 4), (12, 4)])
def test_every_batch_is_full_and_every_epoch_sees_each_row_once(rows, batch_size):
    seen = [at for step in range(1, rows + 1) for at in batch_indices(rows, batch_size, 7, step)]
    assert len(seen) == rows * batch_size
    assert all(sorted(seen[at : at + rows]) == list(range(rows)) for at in range(0, len(seen), rows))
