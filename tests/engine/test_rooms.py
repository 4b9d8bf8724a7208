from collections import Counter

import pytest

from tunery.engine.rooms import Room, whose_turn


@pytest.mark.parametrize(
    ("held", "needs", "expected"),
    [
        ({}, {"a": 50}, "a"),
        ({"a": 7}, {"a": 1}, "a"),
        ({"a": 8}, {"a": 1}, None),
        ({"a": 8}, {"a": 1, "b": 2}, "b"),  # through the reserve
        ({"a": 8}, {"b": 3}, None),
        ({"a": 8, "b": 2}, {"c": 1}, None),
        ({"a": 7, "b": 2}, {"a": 1}, "a"),  # what is in the reserve takes none of the capacity
        ({"a": 4, "b": 3}, {"a": 1, "b": 1}, "b"),
        ({"a": 3, "b": 3}, {"b": 1, "a": 1}, "b"),
        ({"a": 6}, {"a": 1, "b": 5}, None),  # or b would never have room
        ({"a": 6}, {"b": 5, "c": 1}, "c"),
    ],
)
def test_whose_turn_it_is(held, needs, expected):
    room = Room(capacity=8, reserve=2, held=Counter(held))
    assert whose_turn({tenant: {room: more} for tenant, more in needs.items()}) == expected
