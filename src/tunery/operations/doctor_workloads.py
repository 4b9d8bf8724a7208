"""The slow checks of `tunery doctor`, which run a test workload wherever real workloads would run.

On Kubernetes that is each placement: the operator's named choice of nodes, GPUs and image for a pod. On one machine it
is the CPU and the GPU. The workload, `tunery.runner.doctor_check`, serves and trains a tiny model.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from tunery.catalog.capacity import quantity_bytes
from tunery.core.compute.kubernetes.config import Cluster, Placement, Role
from tunery.core.compute.local import LocalCompute
from tunery.core.compute.local_tools import with_local_tools
from tunery.core.compute.one_off import report_of, run_to_end
from tunery.core.compute.types import Compute, Observation, Workload
from tunery.core.errors import OutageError, StartupError
from tunery.core.ids import new_id
from tunery.core.settings import Settings
from tunery.memory.budget import format_bytes
from tunery.operations.doctor import Check
from tunery.operations.startup import open_compute
from tunery.schemas.attempts import GPUS_VARIABLE
from tunery.schemas.cards import Card
from tunery.schemas.examinations import Examination, Report
from tunery.schemas.models import HARDWARE_PROFILES, ProfileName
from tunery.schemas.pool_layouts import PoolGpus

RUN_SECONDS = 1200.0
# How far a declared `gpuMemory` may exceed the real figure. A GPU that is sold as 24 GB has a little less.
CARD_TOLERANCE = 1.1
# Advice for the operator, by the reason that a pod is pending.
REMEDIES = {
    "image_pull": "Check images.workload, the placement's image and images.pullSecrets.",
    "unschedulable": "Compare the placement's requests, nodeSelector and tolerations with the nodes, or try again when "
    "one is free.",
    "queued": "Check the queue that the role's labels name.",
    "starting": "A large image takes minutes to pull, so try a longer --wait. `kubectl get events` shows more.",
}


@dataclass(frozen=True)
class _Target:
    """One place at which to run the test workload, and the roles to test there."""

    name: str
    profile: ProfileName
    roles: tuple[Role, ...]
    placement_name: str | None = None
    placement: Placement | None = None
    as_runner: bool = False
    gpus: int = 1  # how many the workload must find, if it runs on GPUs


def run_workload_checks(settings: Settings, wait_seconds: float, on_start: Callable[[str], None]) -> Iterator[Check]:
    """Run the test workload at each place in turn, and yield the checks that it reports.

    Each workload may wait `wait_seconds` for a machine. `on_start` is called with the name of each place.
    """
    with suppress(StartupError):  # the doctor's quick check of the engine has already reported this error
        settings = with_local_tools(settings)
    # These workloads need a separate folder. In the server's own, a running server would stop them as orphans.
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=settings.data_dir) as folder:
        if settings.compute == "kubernetes" and settings.kubernetes:
            compute = open_compute(settings)
            targets = list(_cluster_targets(settings.kubernetes))
        else:
            compute = LocalCompute(Path(folder))
            targets = [_Target("CPU", "cpu", ("training", "serving"))]
            if not compute.refusal(HARDWARE_PROFILES["gpu"]):
                targets.append(_Target("GPU", "gpu", ("training", "serving"), gpus=settings.training_gpus))
        for target in targets:
            on_start(target.name)
            yield from _check_target(settings, compute, target, wait_seconds)


def _cluster_targets(cluster: Cluster) -> Iterator[_Target]:
    """Yield a target for each placement, or two if its pods differ between training and its other work.

    For training it is one pod of a pool's replica, with all that pod's GPUs.
    """
    for name, placement in cluster.placements.items():
        training, serving = placement.for_pool(), placement.for_role("serving")
        uses_gpu = name == "gpu" or (name != "cpu" and training.gpus + serving.gpus)
        profile: ProfileName = "gpu" if uses_gpu else "cpu"
        if name == "utility":
            yield _Target("Placement utility", "cpu", ("utility",), name, placement)
            if placement.training:
                yield _Target("Placement utility (runners)", "cpu", ("utility",), name, placement, as_runner=True)
        elif training == serving:
            yield _Target(
                f"Placement {name}", profile, ("training", "serving"), name, training, gpus=max(1, training.gpus)
            )
        else:
            yield _Target(
                f"Placement {name} (training)", profile, ("training",), name, training, gpus=max(1, training.gpus)
            )
            yield _Target(
                f"Placement {name} (serving)", profile, ("serving",), name, serving, gpus=max(1, serving.gpus)
            )


def _check_target(settings: Settings, compute: Compute, target: _Target, wait_seconds: float) -> Iterator[Check]:
    """Run the test workload at one target. Yield its findings, or one failed check if it gave no report."""
    hardware = HARDWARE_PROFILES[target.profile].model_copy(update={"placement": target.placement_name})
    engine = settings.engine_on(hardware.device) if "serving" in target.roles else None
    if "training" in target.roles and settings.samples_with_vllm(hardware.device):
        engine = "vllm"
    request = Examination(
        hardware_profile=target.profile,
        engine=engine,
        trains="training" in target.roles,
        vllm_command=settings.vllm_command,
        allow_unconfined_graders=settings.allow_unconfined_graders,
        api_url=settings.internal_url if target.placement else None,
    )
    arguments = ["-m", "tunery.runner.doctor_check", request.model_dump_json()]
    # vLLM divides the tiny model's heads among the GPUs, so it is given the highest power of two of them.
    environment = {GPUS_VARIABLE: str(2 ** (target.gpus.bit_length() - 1))} if target.gpus > 1 else {}
    workload = Workload(
        new_id("doctor-"),
        arguments,
        environment,
        hardware,
        role=target.roles[0],
        as_runner=target.as_runner,
        gpus=PoolGpus(per_node=target.gpus),
    )
    try:
        observation = run_to_end(compute, workload, wait_seconds, RUN_SECONDS)
        report = Report.model_validate_json(report_of(observation))
    except OutageError as error:
        yield Check(target.name, False, str(error))
    except ValidationError:
        yield Check(target.name, False, explain_missing_report(observation, wait_seconds))
    else:
        for finding in report.findings:
            yield Check(f"{target.name}: {finding.name}", finding.passed, finding.detail)
        if report.card and target.gpus > 1:
            yield check_gpu_count(target.name, target.gpus, report.card, on_cluster=bool(target.placement))
        if report.card and target.placement and target.placement_name:
            yield check_declared_memory(target.name, target.placement_name, target.placement.gpu_memory, report.card)


def explain_missing_report(observation: Observation, wait_seconds: float) -> str:
    """Say why a workload gave no report, and what to do."""
    if observation.state == "pending":
        waited = "is waiting" if observation.code == "image_pull" else f"waited {wait_seconds:g} seconds"
        return f"The test pod {waited} for {observation.detail}. {REMEDIES.get(observation.code or '', '')}"
    if observation.state == "running":
        return f"The test workload did not end within {RUN_SECONDS:g} seconds. Give the placement more cpu."
    if observation.state != "exited":
        return "The cluster removed the test pod. Try again."
    remedy = (
        "Raise the placement's memory or disk." if observation.code else "The workload image must be this release's."
    )
    return f"The test workload gave no report, because {observation.detail.rstrip('.')}. {remedy}"


def check_gpu_count(name: str, wanted: int, card: Card, on_cluster: bool) -> Check:
    """Check that a workload found all the GPUs that it was meant to get."""
    name = f"{name}: GPUs"
    if card.count >= wanted:
        return Check(name, True, f"all {wanted} found")
    advice = (
        "Check the device plugin, and that it does not give out slices of one card."
        if on_cluster
        else "Lower TUNERY_TRAINING_GPUS, or check CUDA_VISIBLE_DEVICES."
    )
    return Check(name, False, f"Only {card.count} of {wanted} found. {advice}")


def check_declared_memory(name: str, placement: str, declared: str | None, card: Card) -> Check:
    """Compare a placement's `gpuMemory` setting with the GPU that its workload found.

    The server cannot see the GPU, so it relies on that setting to refuse early the work that would not fit.
    """
    name = f"{name}: gpuMemory"
    advice = f"Set placements.{placement}.gpuMemory to {card.total_bytes // 2**20}Mi."
    if not declared:
        return Check(name, False, f"Not set, so work that is too large is refused only once its pod starts. {advice}")
    if quantity_bytes(declared) > card.total_bytes * CARD_TOLERANCE:
        return Check(name, False, f"Set to {declared}, but the card has {format_bytes(card.total_bytes)}. {advice}")
    return Check(name, True, declared)
