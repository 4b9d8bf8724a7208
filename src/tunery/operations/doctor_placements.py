"""The part of `tunery doctor` that runs a real workload on each placement, or on each of one machine's devices."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from tunery.catalog.capacity import quantity_bytes
from tunery.core.compute.kubernetes.config import Cluster, Placement, Role
from tunery.core.compute.local import LocalCompute
from tunery.core.compute.local_tools import with_local_tools
from tunery.core.compute.types import Compute, Observation, Workload
from tunery.core.errors import OutageError, StartupError
from tunery.core.ids import new_id
from tunery.core.settings import Settings
from tunery.memory.budget import gib
from tunery.operations.doctor import Check
from tunery.operations.startup import open_compute
from tunery.schemas.cards import Card
from tunery.schemas.examinations import Examination, Report
from tunery.schemas.models import HARDWARE_PROFILES

POLL_SECONDS = 0.5
IMAGE_PULL_SECONDS = 30.0  # of refusals, which are not mended by waiting
RUN_SECONDS = 1200.0
# A card that is sold as 24 GB has a little less.
CARD_TOLERANCE = 1.1
# By the reason that a pod is pending.
REMEDIES = {
    "image_pull": "Check images.workload, the placement's image and images.pullSecrets.",
    "unschedulable": "Compare the placement's requests, nodeSelector and tolerations with the nodes, or try again when "
    "one is free.",
    "queued": "Check the queue that the role's labels name.",
    "starting": "A large image takes minutes to pull, so try a longer --wait. `kubectl get events` shows the rest.",
}


@dataclass(frozen=True)
class _Target:
    name: str
    profile: Literal["cpu", "gpu"]
    roles: tuple[Role, ...]
    placement_name: str | None = None
    placement: Placement | None = None


def examine_placements(settings: Settings, wait_seconds: float, on_start: Callable[[str], None]) -> Iterator[Check]:
    """Run the workloads one after another. Each may wait `wait_seconds` for a machine."""
    with suppress(StartupError):  # which the check of the engine has reported
        settings = with_local_tools(settings)
    # A folder of its own, or a running server would stop these workloads as orphans.
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=settings.data_dir) as folder:
        if settings.compute == "kubernetes" and settings.kubernetes:
            compute, targets = open_compute(settings), list(_on_cluster(settings.kubernetes))
        else:
            compute = LocalCompute(Path(folder))
            targets = [_Target("CPU", "cpu", ("training", "serving"))]
            if not compute.refusal(HARDWARE_PROFILES["gpu"]):
                targets.append(_Target("GPU", "gpu", ("training", "serving")))
        for target in targets:
            on_start(target.name)
            yield from _examine(settings, compute, target, wait_seconds)


def _on_cluster(cluster: Cluster) -> Iterator[_Target]:
    """A placement whose training and serving pods differ is examined once for each."""
    for name, whole in cluster.placements.items():
        training, serving = whole.for_role("training"), whole.for_role("serving")
        profile: Literal["cpu", "gpu"] = (
            "gpu" if name == "gpu" or (name != "cpu" and training.gpus + serving.gpus) else "cpu"
        )
        if name == "utility":
            yield _Target("Placement utility", "cpu", ("utility",), name, whole)
        elif training == serving:
            yield _Target(f"Placement {name}", profile, ("training", "serving"), name, training)
        else:
            yield _Target(f"Placement {name} (training)", profile, ("training",), name, training)
            yield _Target(f"Placement {name} (serving)", profile, ("serving",), name, serving)


def _examine(settings: Settings, compute: Compute, target: _Target, wait_seconds: float) -> Iterator[Check]:
    hardware = HARDWARE_PROFILES[target.profile].model_copy(update={"placement": target.placement_name})
    engine = settings.engine_on(hardware.device) if "serving" in target.roles else None
    if "training" in target.roles and settings.samples_with_vllm(hardware.device):
        engine = "vllm"
    asked = Examination(
        hardware_profile=target.profile,
        engine=engine,
        trains="training" in target.roles,
        vllm_command=settings.vllm_command,
        allow_unconfined_graders=settings.allow_unconfined_graders,
        api_url=settings.internal_url if target.placement else None,
    )
    arguments = ["-m", "tunery.runner.examination", asked.model_dump_json()]
    workload = Workload(new_id("doctor-"), arguments, {}, hardware, role=target.roles[0])
    try:
        seen = _run(compute, workload, wait_seconds)
        report = Report.model_validate_json(seen.output.rpartition("\n")[2])
    except OutageError as error:
        yield Check(target.name, False, str(error))
    except ValidationError:
        yield Check(target.name, False, explain_silence(seen, wait_seconds))
    else:
        yield from (Check(f"{target.name}: {each.name}", each.passed, each.detail) for each in report.findings)
        if report.card and target.placement and target.placement_name:
            yield check_declared_memory(target.name, target.placement_name, target.placement.gpu_memory, report.card)


def _run(compute: Compute, workload: Workload, wait_seconds: float) -> Observation:
    """Return the last observation of the workload, which is stopped however this ends."""
    began = time.monotonic()
    try:
        compute.start(workload)
        while (seen := compute.observe(workload.name)).state in ("pending", "running"):
            limit = wait_seconds + (RUN_SECONDS if seen.state == "running" else 0)
            if time.monotonic() - began > (min(limit, IMAGE_PULL_SECONDS) if seen.code == "image_pull" else limit):
                break
            time.sleep(POLL_SECONDS)
        return seen
    finally:
        compute.stop(workload.name)


def explain_silence(seen: Observation, wait_seconds: float) -> str:
    """Say why a workload gave no report, and what to do."""
    if seen.state == "pending":
        waited = "is waiting" if seen.code == "image_pull" else f"waited {wait_seconds:g} seconds"
        return f"Its pod {waited} for {seen.detail}. {REMEDIES.get(seen.code or '', '')}"
    if seen.state == "running":
        return f"Its workload did not end within {RUN_SECONDS:g} seconds. Give the placement more cpu."
    if seen.state != "exited":
        return "The cluster took its pod away. Try again."
    remedy = "Raise the placement's memory or disk." if seen.code else "The workload image must be this release's."
    return f"Its workload gave no report, because {seen.detail.rstrip('.')}. {remedy}"


def check_declared_memory(name: str, placement: str, declared: str | None, card: Card) -> Check:
    """The control plane cannot see a card, so it refuses what does not fit by the placement's word."""
    setting = f"Set placements.{placement}.gpuMemory to {card.total_bytes // 2**20}Mi"
    if not declared:
        return Check(
            f"{name}: gpuMemory", False, f"It is not set, so what cannot fit is refused only in its pod. {setting}."
        )
    if quantity_bytes(declared) > card.total_bytes * CARD_TOLERANCE:
        return Check(
            f"{name}: gpuMemory", False, f"It is {declared}, and the card has {gib(card.total_bytes)}. {setting}."
        )
    return Check(f"{name}: gpuMemory", True, declared)
