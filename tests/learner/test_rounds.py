"""How an operation's sequences are divided among a learner's ranks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunery.learner.passes import tokens_in_pass
from tunery.learner.rounds import passes_for_ranks
from tunery.schemas.models import HARDWARE_PROFILES

HARDWARE = HARDWARE_PROFILES["cpu"].model_copy(update={"training_tokens": 400})


def groups(*shapes):
    """Return the sequences of groups, each of which is given as its prompt's length, its answers and their length."""
    return [
        [group] * prompt + [100 + answer] * length
        for group, (prompt, answers, length) in enumerate(shapes)
        for answer in range(answers)
    ]


def sizes(sequences, ranks, shares_prefixes=True):
    passes = passes_for_ranks(sequences, HARDWARE, shares_prefixes, ranks)
    return [tokens_in_pass([sequences[index] for index in indices], shares_prefixes) for indices in passes]


@pytest.mark.parametrize(
    ("shapes", "ranks", "expected"),
    [
        pytest.param([(50, 4, 10)] * 4, 1, [360], id="one rank"),
        pytest.param([(50, 4, 10)] * 4, 2, [180, 180], id="one pass is spread"),
        pytest.param([(50, 4, 10)] * 4, 4, [90] * 4, id="a group for each rank"),
        pytest.param([(50, 4, 10)] * 3, 2, [180, 90], id="groups stay whole"),
        pytest.param([(300, 8, 5)], 4, [340], id="a long prompt is not repeated"),
        pytest.param([(10, 4, 80)], 2, [170, 170], id="long answers are spread"),
        pytest.param([(10, 2, 5)] * 2, 2, [40], id="too little to spread"),
        pytest.param([(50, 4, 10)] * 10, 2, [360, 360, 90, 90], id="the last round is filled"),
        pytest.param([(50, 4, 10)] * 6, 2, [270, 270], id="the last round is evened out"),
        pytest.param([(900, 1, 1), (50, 4, 10), (880, 1, 1)], 2, [901, 881, 70, 70], id="long ones share a round"),
    ],
)
def test_a_round_has_passes_of_about_one_length(shapes, ranks, expected):
    assert sizes(groups(*shapes), ranks) == expected


def test_padded_sequences_are_spread_too():
    assert sizes(groups((50, 4, 10)), 2, shares_prefixes=False) == [120, 120]


@given(
    st.lists(st.tuples(st.integers(1, 200), st.integers(1, 5), st.integers(1, 60)), min_size=1, max_size=8),
    st.integers(2, 8),
    st.booleans(),
)
def test_every_sequence_is_in_one_pass_and_no_pass_outgrows_the_memory_plan(shapes, ranks, shares_prefixes):
    sequences = groups(*shapes)
    passes = passes_for_ranks(sequences, HARDWARE, shares_prefixes, ranks)
    assert sorted(index for indices in passes for index in indices) == list(range(len(sequences)))
    assert max(sizes(sequences, ranks, shares_prefixes)) <= HARDWARE.training_tokens
