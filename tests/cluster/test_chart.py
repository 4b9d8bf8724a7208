"""The chart in a real cluster, with PostgreSQL and S3, under its own RBAC and the `restricted` standard."""

import pytest

from tests.support import chart, tasks

pytestmark = [pytest.mark.services, pytest.mark.timeout(900)]


def test_in_the_cluster_a_job_is_trained_served_and_billed(tmp_path):
    def values():
        one_server = {"api": {"replicas": 1}, "placements": {"cpu": {"training": {"gpus": 1}}}}
        return chart.from_this_source() | one_server

    with chart.installed(tmp_path, values) as site:
        tenant = site.tenant
        # The job's share of the pool is rounded down, so it needs more than a second of work to be billed.
        job = tenant.sdk.jobs.wait(tasks.start(tenant, max_steps=16, max_completion_tokens=128), timeout=400)
        reply = tenant.openai.completions.create(model=job.fine_tuned_model, prompt="a", max_tokens=1)
        assert reply.usage.completion_tokens == tenant.used("output_tokens") == 1 and tenant.used("training_seconds")
        assert (site.models / "compiled/shared").is_dir()
        ((replica,),) = (pool.replicas for pool in site.operator.training_pools.list())
        assert replica.shared and tenant.used("training_seconds") <= replica.busy_seconds


@pytest.mark.parametrize(
    "setting",
    [
        "existingSecret=",
        "blobs.url=file:///a",
        "api.replica=2",
        "settings.TUNERY_ADMIN_KEY=a",
        "ingress.enabled=true",
        "placements.gpu.gpuMemory=24GB",
        "placements.gpu.training.nodes=33",
        "placements.gpu.extraResources.memory=1",
    ],
)
def test_the_cluster_charts_schema_refuses(setting):
    assert chart.template().returncode == 0
    assert "schema" in chart.template(setting).stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["gpu.gpus=4", "gpu.training.nodes=2", "gpu.samplerGpus=8"], "gpu: samplerGpus must be fewer than all 8"),
        (["gpu.gpus=8", "gpu.samplerGpus=3", "gpu.samplerReplicas=2"], "gpu: samplerGpus must be set to a multiple"),
        (["gpu.gpus=8", "gpu.samplerReplicas=2"], "gpu: samplerGpus must be set to a multiple"),
        (["gpu.serving.nodes=2"], "gpu: nodes is for training pools"),
        (["utility.training.nodes=2"], "utility: nodes is for training pools"),
    ],
)
def test_the_chart_refuses_a_pool_that_cannot_be_laid_out(settings, message):
    assert f"placements.{message}" in chart.template(*(f"placements.{each}" for each in settings)).stderr


@pytest.mark.parametrize(
    ("settings", "has_rights"),
    [
        ([], False),
        (["placements.gpu.nodes=2"], True),
        (["placements.gpu.nodes=2", "placements.gpu.training.nodes=1"], False),
        (["placements.gpu.nodes=2", "networkPolicies.enabled=false"], False),
    ],
)
def test_the_servers_may_create_network_policies_only_if_a_replica_needs_one(settings, has_rights):
    by_kind = {each["kind"]: each for each in chart.rendered(*settings)}
    resources = [resource for rule in by_kind["Role"]["rules"] for resource in rule["resources"]]
    assert ("networkpolicies" in resources) == ("ValidatingAdmissionPolicy" in by_kind) == has_rights
