from tunery.serving.gateway.balancer import Balancer


def test_a_full_pool_still_takes_a_tenant_that_has_under_its_share():
    balancer = Balancer(32)
    for tenant in ["a", "b"] * 256:
        assert balancer.has_place(tenant, 512)
        balancer.enter(tenant)
    assert [balancer.has_place(tenant, 512) for tenant in "abc"] == [False, False, True]
    while balancer.has_place("c", 512):
        balancer.enter("c")
    assert balancer.requests == 512 + 512 // 3
