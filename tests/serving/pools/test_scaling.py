import pytest

from tunery.serving.gateway.balancer import Balancer
from tunery.serving.pools.replicas import Replica
from tunery.serving.pools.scaling import Scale, next_scale


@pytest.mark.parametrize(
    ("least", "most", "needed", "sizes"),
    [
        (0, 4, "0100000000", "0111111000"),  # the first at once, and none after a lull
        (0, 4, "1133111333333", "1111111111333"),  # a burst is not enough
        (0, 2, "99999", "11122"),
        (2, 4, "00000000", "22222222"),
        (0, 4, "4444121111111111", "1114444442222221"),  # down to the lull's peak, and then further
        (0, 4, "22220002000000", "11122222222220"),
        (0, 0, "55", "00"),
    ],
)
def test_replicas_follow_load_second_by_second(least, most, needed, sizes):
    scale, found = Scale(), ""
    for now, need in enumerate(needed):
        scale = next_scale(scale, int(need), least, most, now, idle_seconds=5)
        found += str(scale.size)
    assert found == sizes


def test_a_lowered_maximum_holds_at_once():
    assert next_scale(Scale(5), 5, 0, 2, 0, 600).size == 2


def replica(name, *adapters):
    return Replica(name, "", "", "", frozenset(adapters))


def test_requests_go_where_their_adapter_is_until_that_replica_is_full():
    balancer, replicas = Balancer(2), [replica("a", "x"), replica("b", "y")]
    assert [balancer.take(replicas, "y").id for _ in range(5)] == ["b", "b", "a", "a", "a"]


def test_new_adapters_are_spread_and_then_stay_put():
    balancer, replicas, chosen = Balancer(2), [replica("a"), replica("b")], []
    for adapter in "xyxyyx":
        chosen.append(balancer.take(replicas, adapter))
        balancer.release(chosen[-1])
    assert "".join(each.id for each in chosen) == "ababba"


def test_a_replica_that_failed_is_avoided_unless_it_is_the_only_one():
    balancer, replicas = Balancer(2), [replica("a", "x"), replica("b")]
    balancer.release(balancer.take(replicas, "x"), failed=True)
    assert (balancer.take(replicas, "x").id, balancer.take(replicas[:1], "x").id) == ("b", "a")
