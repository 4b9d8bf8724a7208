"""Where a job's two pods run on Kubernetes, and what each is given."""

import pytest

from tunery.core.compute.kubernetes import manifests
from tunery.core.compute.kubernetes.config import Cluster, Placement
from tunery.core.compute.types import Workload
from tunery.core.settings import Settings
from tunery.operations.startup import job_deadline_seconds
from tunery.schemas.attempts import DISK_VARIABLE, PORT_VARIABLE
from tunery.schemas.models import HARDWARE_PROFILES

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
