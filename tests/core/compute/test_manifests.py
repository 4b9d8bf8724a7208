"""Where a job's two pods run on Kubernetes, and what each is given."""

import pytest
from pydantic import ValidationError

from tunery.core.compute.kubernetes import manifests
from tunery.core.compute.kubernetes.config import Cluster, Placement
from tunery.core.compute.types import Workload
from tunery.core.settings import Settings
from tunery.operations.startup import job_deadline_seconds
from tunery.schemas.attempts import CORES_VARIABLE, DISK_VARIABLE, GPUS_VARIABLE, NODE_VARIABLE, PORT_VARIABLE
from tunery.schemas.models import HARDWARE_PROFILES
from tunery.schemas.pool_layouts import PoolGpus

CLUSTER = Cluster(
    namespace="a",
    installation="a",
    image="a",
    modelCacheClaim="a",
    compileCache="/models/compiled",
    placements={
        "gpu": {"gpus": 2, "memory": "48Gi", "nodeSelector": {"pool": "h100"}},
        "utility": {"gpus": 1, "disk": "5Gi", "runtimeClassName": "gvisor", "training": {"disk": "20Gi"}},
    },
    roles={role: {"labels": {"queue": role}, "priorityClassName": role} for role in ("training", "utility")},
)


def job_of(kind, tenant_id=None):
    return manifests.manifest(CLUSTER, Workload(f"{kind}-1", [], {}, HARDWARE_PROFILES["gpu"], tenant_id), 600)


def parts(job):
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {each["name"]: each.get("value") for each in container["env"]}
    compiled = [mount["subPath"] for mount in container["volumeMounts"] if mount["mountPath"] == manifests.COMPILED]
    return pod, container["resources"]["limits"], variables, compiled


@pytest.mark.parametrize(("tenant_id", "cache"), [(None, "compiled/shared"), ("tenant-1", "compiled/tenant-1")])
def test_a_learner_is_a_job_with_one_gpu_its_owners_compile_cache_and_no_deadline(tenant_id, cache):
    job = job_of("learner", tenant_id)
    pod, limits, variables, compiled = parts(job)
    assert (job["kind"], job["spec"]["backoffLimit"]) == ("Job", 0) and "activeDeadlineSeconds" not in job["spec"]
    assert (limits, pod["nodeSelector"]) == ({"memory": "48Gi", "nvidia.com/gpu": "1"}, {"pool": "h100"})
    assert job["metadata"]["labels"]["queue"] == pod["priorityClassName"] == "training"
    assert (compiled, variables[PORT_VARIABLE]) == ([cache], str(manifests.LEARNER_PORT))
    assert CORES_VARIABLE in variables


def test_a_replica_gets_the_gpus_that_it_was_created_with_and_a_merge_gets_one():
    training = {"gpus": 8, "nodes": 2, "extraResources": {"rdma/hca": 1}}
    cluster = CLUSTER.model_copy(update={"placements": {"gpu": Placement(gpus=2, training=training)}})
    replica = Workload("learner-1", [], {}, HARDWARE_PROFILES["gpu"], gpus=PoolGpus(nodes=3, per_node=4))
    job = manifests.manifest(cluster, replica, 600)
    _, limits, variables, _ = parts(job)
    assert (limits["nvidia.com/gpu"], limits["rdma/hca"], variables[GPUS_VARIABLE]) == ("4", "1", "4")
    assert job["spec"]["parallelism"] == job["spec"]["completions"] == 3 and NODE_VARIABLE in variables

    merge = manifests.manifest(cluster, Workload("merge-1", [], {}, HARDWARE_PROFILES["gpu"]), 600)
    assert parts(merge)[1]["nvidia.com/gpu"] == "1" and "parallelism" not in merge["spec"]


@pytest.mark.parametrize(
    ("placements", "message"),
    [
        ({"a": {"gpus": 4, "training": {"samplerGpus": 4}}}, "placements.a: the samplers' GPUs must be fewer than all"),
        ({"a": {"gpus": 8, "samplerReplicas": 2}}, "placements.a: the samplers' GPUs must be set to a multiple"),
        ({"a": {"serving": {"nodes": 2}}}, "placements.a: nodes is for training pools"),
        ({"utility": {"alwaysShard": True}}, "placements.utility: alwaysShard is for training pools"),
    ],
)
def test_a_server_refuses_to_start_with_a_pool_that_cannot_be_laid_out(placements, message):
    with pytest.raises(ValidationError, match=message):
        Cluster(namespace="a", installation="a", image="a", modelCacheClaim="a", placements=placements)


def test_a_gpu_models_runner_is_a_utility_pod_with_more_disk_no_gpu_and_a_read_only_cache():
    job = job_of("train", "tenant-1")
    pod, limits, variables, compiled = parts(job)
    assert (limits, variables["NVIDIA_VISIBLE_DEVICES"]) == ({"memory": "4Gi", "ephemeral-storage": "20Gi"}, "void")
    assert (pod["nodeSelector"], pod["runtimeClassName"], job["spec"]["activeDeadlineSeconds"]) == ({}, "gvisor", 600)
    assert job["metadata"]["labels"]["queue"] == pod["priorityClassName"] == "utility"
    (models,) = (volume for volume in pod["volumes"] if volume["name"] == "models")
    assert models["persistentVolumeClaim"]["readOnly"] and not compiled


@pytest.mark.parametrize("disk", [None, "60Gi"])
def test_a_learner_is_told_the_limit_on_its_disk_if_it_has_one(disk):
    cluster = CLUSTER.model_copy(update={"placements": {"gpu": Placement(disk=disk)}})
    job = manifests.manifest(cluster, Workload("learner-1", [], {}, HARDWARE_PROFILES["gpu"], None), 600)
    assert (DISK_VARIABLE in parts(job)[2]) == bool(disk)


def test_a_runners_deadline_leaves_it_its_whole_time_after_the_longest_wait_for_its_pool():
    settings = Settings(attempt_timeout_seconds=600, queue_timeout_seconds=86_400, pending_timeout_seconds=7200)
    assert job_deadline_seconds(settings) > 86_400 + 7200 + 600


def test_the_check_of_a_job_does_not_get_the_runners_sizes():
    _, limits, _, _ = parts(job_of("admit", "tenant-1"))
    assert limits["ephemeral-storage"] == "5Gi"
