"""Builds the manifest of a workload's Job or Deployment, and of the NetworkPolicy of a group.

A group is a training pool's replica that has several pods.
Every pod meets the `restricted` Pod Security Standard, and holds no text that a tenant wrote.
"""

from pathlib import Path
from typing import Any

from tunery.core.compute.kubernetes.config import Cluster, Placement, Role, Scheduling
from tunery.core.compute.types import Workload
from tunery.schemas.attempts import (
    CORES_VARIABLE,
    DISK_VARIABLE,
    GPUS_VARIABLE,
    HOST_VARIABLE,
    NODE_VARIABLE,
    PATIENCE_VARIABLE,
    PORT_VARIABLE,
    RENDEZVOUS_PORT_VARIABLE,
)
from tunery.schemas.models import HardwareProfile

# The labels on every workload.
INSTALLATION = "tunery/installation"
WORKLOAD = "tunery/workload"
KIND = "tunery/kind"
NODES = "tunery/nodes"  # only on a group, where it is the number of pods
INDEX = "batch.kubernetes.io/job-completion-index"  # which of a group's pods this is. Kubernetes sets it
QUEUE = "kueue.x-k8s.io/queue-name"  # the operator sets this for a role, to have Kueue admit its Jobs
# Where a pod mounts the model cache and the compile cache.
MODELS = "/models"
COMPILED = "/compiled"
DOCTOR_KIND = "doctor"  # the kind of workload that `tunery doctor` runs
DOCTOR_DEADLINE_SECONDS = 7200
RUNNER_KIND = "train"
LEARNER_KIND = "learner"  # a replica of a training pool
# The chart's NetworkPolicy opens only this port of a learner to runners, since torch and vLLM listen on others too.
LEARNER_PORT = 8100
RENDEZVOUS_PORT = 8101  # where a group's first pod waits for the others
ROLES: dict[str, Role] = {LEARNER_KIND: "training", "merge": "training", "engine": "serving"}
# How long a pod keeps retrying an unreachable API. Upgrading the API, or a failover of the database, should not
# cost a job its step.
PATIENCE_SECONDS = 900
_DISK_LIMIT = {"name": DISK_VARIABLE, "valueFrom": {"resourceFieldRef": {"resource": "limits.ephemeral-storage"}}}
_GROUP_VARIABLES = [
    {"name": NODE_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX}']"}}},
    {"name": RENDEZVOUS_PORT_VARIABLE, "value": str(RENDEZVOUS_PORT)},
]


def placement_name(hardware: HardwareProfile) -> str:
    return hardware.placement or ("gpu" if hardware.device == "cuda" else "cpu")


def manifest(cluster: Cluster, workload: Workload, deadline_seconds: int) -> dict[str, Any]:
    """Return a Deployment for an inference engine, and a Job for any other workload.

    Each replica is a Deployment of its own, because the pool reconciler chooses which replica to drain. A training
    pool's replica is a Job, because a Deployment would replace a lost pod with one that holds a GPU and no adapters.
    """
    role = _role(workload)
    placement = _placement(cluster, workload)
    is_doctor = workload.kind == DOCTOR_KIND
    # With serving's priority, a workload of `tunery doctor` could take a job's GPU.
    scheduling = cluster.roles.get("training" if is_doctor and role == "serving" else role, Scheduling())
    labels = {**scheduling.labels, INSTALLATION: cluster.installation, WORKLOAD: workload.name, KIND: workload.kind}
    if is_group(workload):
        labels[NODES] = str(workload.gpus.nodes)
    pod = _pod(cluster, workload, placement) | _without_none(priorityClassName=scheduling.priority_class_name)
    metadata = {"name": workload.name, "labels": labels}
    if workload.kind == "engine":
        template = {"metadata": {"labels": labels}, "spec": pod}
        spec = {"replicas": 1, "selector": {"matchLabels": {WORKLOAD: workload.name}}, "template": template}
        return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}
    # Kubernetes retries nothing: the next try is a new attempt, with a new token.
    template = {"metadata": {"labels": labels}, "spec": {**pod, "restartPolicy": "Never"}}
    spec = {"template": template, **(_group_spec(workload.gpus.nodes) if is_group(workload) else {"backoffLimit": 0})}
    if workload.kind != LEARNER_KIND:  # a learner outlives its jobs, and ends by itself if no server answers it
        spec["activeDeadlineSeconds"] = deadline_seconds
    if is_doctor:  # no server stops this workload if `tunery doctor` is killed
        spec |= {"activeDeadlineSeconds": DOCTOR_DEADLINE_SECONDS, "ttlSecondsAfterFinished": 600}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def is_group(workload: Workload) -> bool:
    return workload.gpus.nodes > 1


def network_policy(cluster: Cluster, name: str, job_uid: str) -> dict[str, Any]:
    """Return the policy that lets a group's pods reach each other on any port, since NCCL and gloo choose their own.

    It adds to the chart's policies, which close those ports. Kubernetes deletes it with the group's Job. The chart's
    admission policy refuses a NetworkPolicy of any other shape from the servers.
    """
    labels = {INSTALLATION: cluster.installation, WORKLOAD: name, KIND: LEARNER_KIND}
    group = {"podSelector": {"matchLabels": labels}}
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job_uid}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": name, "labels": labels, "ownerReferences": [owner]},
        "spec": {
            **group,
            "policyTypes": ["Ingress", "Egress"],
            "ingress": [{"from": [group]}],
            "egress": [{"to": [group]}],
        },
    }


def compile_cache(cluster: Cluster, workload: Workload) -> Path | None:
    """Return the folder for vLLM's compiled kernels, or None if the workload cannot run vLLM on a GPU.

    Later pods execute what is in the folder, so each tenant has its own. Shared pools run no tenant's code, so they
    all use one folder.
    """
    if (
        cluster.compile_cache
        and workload.kind in (LEARNER_KIND, "engine", DOCTOR_KIND)
        and _placement(cluster, workload).gpus
    ):
        return cluster.compile_cache / (workload.tenant_id or "shared")
    return None


def _role(workload: Workload) -> Role:
    return workload.role or ROLES.get(workload.kind, "utility")


def _placement(cluster: Cluster, workload: Workload) -> Placement:
    if workload.kind == RUNNER_KIND or workload.as_runner:
        return cluster.placements["utility"].for_runner()
    role = _role(workload)
    placement = cluster.placements["utility" if role == "utility" else placement_name(workload.hardware)].for_role(role)
    if role == "training" and placement.gpus:  # the count that was fixed, and is billed, when the replica was created
        return placement.model_copy(update={"gpus": workload.gpus.per_node})
    return placement


def _group_spec(nodes: int) -> dict[str, Any]:
    """Return the fields that make a Job a group. Without Kueue's annotation for partial admission, it starts whole."""
    return {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        # With `backoffLimit`, Kubernetes would delete the other pods when one failed, and with them the true cause.
        "backoffLimitPerIndex": 0,
        "suspend": True,  # until Kueue admits it, or else until its NetworkPolicy exists
    }


def _pod(cluster: Cluster, workload: Workload, placement: Placement) -> dict[str, Any]:
    gpus = {placement.gpu_resource: str(placement.gpus)} if placement.gpus else {}
    disk = {"ephemeral-storage": placement.disk} if placement.disk else {}
    extra = {name: str(amount) for name, amount in placement.extra_resources.items()}
    limits = {**extra, "memory": placement.memory, **gpus, **disk}
    cache = compile_cache(cluster, workload)
    cache_mounts = (
        [{"name": "models", "mountPath": COMPILED, "subPath": f"{cache.parent.name}/{cache.name}"}] if cache else []
    )
    # A sandbox pod loads no model, so it does not get the cache, which also holds other tenants' private models.
    loads_models = workload.kind != "sandbox"
    models_mount = {"name": "models", "mountPath": MODELS, "readOnly": True}
    models_claim = {"claimName": cluster.model_cache_claim, "readOnly": not cache}
    variables = {
        "HOME": "/work",
        "USER": "tunery",  # libraries ask for a name, and the user id may have none
        "HF_HUB_CACHE": f"{MODELS}/huggingface/hub",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "GOMP_SPINCOUNT": "1000",  # shortens OpenMP's busy-wait, which is slow on shared cores
        GPUS_VARIABLE: str(placement.gpus),
        PATIENCE_VARIABLE: str(PATIENCE_SECONDS),
        # NVIDIA's runtime would otherwise show every GPU on the node to a pod that asked for none.
        **({} if gpus else {"NVIDIA_VISIBLE_DEVICES": "void"}),
        **({"VLLM_CACHE_ROOT": f"{COMPILED}/vllm", "TRITON_CACHE_DIR": f"{COMPILED}/triton"} if cache else {}),
        **({PORT_VARIABLE: str(LEARNER_PORT)} if workload.kind == LEARNER_KIND else {}),
        **workload.environment,
    }
    container = {
        "name": "workload",
        "image": placement.image or cluster.image,
        "imagePullPolicy": cluster.image_pull_policy,
        # Kubernetes would expand `$(NAME)` in an argument, unless the `$` is doubled.
        "command": [cluster.python, "-P", *(argument.replace("$", "$$") for argument in workload.arguments)],
        "workingDir": "/work",
        "env": [
            *({"name": name, "value": value} for name, value in variables.items()),
            {"name": HOST_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": CORES_VARIABLE, "valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}},
            *([_DISK_LIMIT] if disk and workload.kind == LEARNER_KIND else []),
            *(_GROUP_VARIABLES if is_group(workload) else []),
            *cluster.env,
        ],
        "resources": {"requests": {"cpu": str(placement.cpu), **limits}, "limits": limits},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": "work", "mountPath": "/work"},
            {"name": "tmp", "mountPath": "/tmp"},
            {"name": "shared-memory", "mountPath": "/dev/shm"},
            *([models_mount] if loads_models else []),
            *cache_mounts,
            *cluster.volume_mounts,
        ],
    }
    return {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service called vllm would set VLLM_PORT, and break the engine's start
        "terminationGracePeriodSeconds": cluster.grace_seconds,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": cluster.user,
            "runAsGroup": cluster.user,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "nodeSelector": placement.node_selector,
        "tolerations": placement.tolerations,
        "imagePullSecrets": cluster.image_pull_secrets,
        "containers": [container],
        "volumes": [
            {"name": "work", "emptyDir": {}},
            {"name": "tmp", "emptyDir": {}},
            {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": placement.shared_memory}},
            *([{"name": "models", "persistentVolumeClaim": models_claim}] if loads_models else []),
            *cluster.volumes,
        ],
        **_without_none(serviceAccountName=cluster.service_account_name, runtimeClassName=placement.runtime_class_name),
    }


def _without_none(**fields: str | None) -> dict[str, str]:
    return {name: value for name, value in fields.items() if value}
