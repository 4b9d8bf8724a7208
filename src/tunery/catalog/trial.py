"""Tries a model before it is added, so that one that cannot be trained or served is refused then and not in a job.

The control plane has no torch, so a workload does the trying (`runner/trial/`) while the request waits. That workload
belongs to no tenant, is not billed and has no attempt. Its name holds the time by which it is sure to be over.
"""

import tempfile
import threading
import time
from pathlib import Path

from pydantic import ValidationError

from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core.compute.one_off import report_of, run_to_end
from tunery.core.compute.types import Observation, Workload
from tunery.core.errors import ApiError, OutageError
from tunery.core.ids import new_id
from tunery.core.platform import Platform
from tunery.families.architecture import Architecture
from tunery.families.family import layer_kind
from tunery.schemas.model_trials import RUN_SECONDS, ModelTrial, TrialReport
from tunery.schemas.models import HARDWARE_PROFILES, CatalogEntry
from tunery.weights import linear_modules

WAIT_SECONDS = 600  # for a machine, and for its image
_PREFIX = "trial-"
_one_at_a_time = threading.Lock()  # each trial takes about a gigabyte


def try_model(platform: Platform, entry: CatalogEntry, folder: Path) -> TrialReport:
    """Return the report of a trial that passed, or raise `ApiError`. `folder` need not hold the weights yet."""
    settings = platform.settings
    embedded_serves = capacity.engine_for(settings, entry, shared=True) == "embedded"
    vllm_samples = settings.samples_with_vllm(entry.hardware.device) and entry.vllm_takes_adapters
    trial = ModelTrial(
        folder=folder.absolute(),
        chat_template=entry.chat_template,
        context_length=entry.context_length,
        hardware_profile=entry.hardware_profile,
        precision=entry.hardware.dtype,
        vllm_command=settings.vllm_command if vllm_samples or not embedded_serves else None,
        embedded_serves=embedded_serves,
    )
    report = _run(platform, trial)
    if report.outcome == "failed":
        raise _refusal(entry, folder, report.reason)
    if report.outcome == "inconclusive":
        advice = "This is no verdict on the model. To add it untried, give `skip_trial` (`--skip-trial`)."
        raise ApiError(503, f"{entry.id} could not be tried: {report.reason}. {advice}", code="trial_inconclusive")
    return report


def require_trained_layers(entry: CatalogEntry, folder: Path, report: TrialReport) -> None:
    """Refuse a model whose files lack a kind of layer that its copy trained, since no checkpoint would fit them."""
    in_files = set(map(layer_kind, linear_modules(folder)))
    if missing := sorted(set(report.trained_layers) - in_files):
        problem = (
            f"has weights with no tensor for {missing[0]}, which a job would train. Its checkpoints would be refused"
        )
        raise _refusal(entry, folder, problem)


def may_be_running(workload_name: str) -> bool:
    """Return whether this is a trial that some server may still be waiting for."""
    return workload_name.startswith(_PREFIX) and time.time() < int(workload_name.split("-")[1])


def _refusal(entry: CatalogEntry, folder: Path, problem: str) -> ApiError:
    model_type = Architecture.read(folder).model_type
    return ApiError(400, f"source: {entry.source} ({model_type}) {problem}.", "source", "model_not_supported")


def _run(platform: Platform, trial: ModelTrial) -> TrialReport:
    # The trial is passed as a file because a chat template can outgrow a command line. Workloads can read this folder.
    copies = catalog.copies_folder(platform.settings).absolute()
    copies.mkdir(parents=True, exist_ok=True)
    with _one_at_a_time, tempfile.TemporaryDirectory(prefix="partial-", dir=copies) as scratch:
        trial_file = Path(scratch, "trial.json")
        trial_file.write_text(trial.model_dump_json(), "utf-8")
        name = new_id(f"{_PREFIX}{int(time.time()) + WAIT_SECONDS + RUN_SECONDS}-")
        workload = Workload(name, ["-m", "tunery.runner.trial", str(trial_file)], {}, HARDWARE_PROFILES["cpu"])
        try:
            observation = run_to_end(platform.compute, workload, WAIT_SECONDS, RUN_SECONDS)
            return TrialReport.model_validate_json(report_of(observation))
        except OutageError as error:
            return TrialReport(outcome="inconclusive", reason=str(error).rstrip("."))
        except ValidationError:
            return TrialReport(outcome="inconclusive", reason=_why_no_report(observation))


def _why_no_report(observation: Observation) -> str:
    if observation.state == "pending":
        return f"its workload is still waiting for {observation.detail or 'its libraries to load'}"
    if observation.state == "running":
        return "its workload did not end in time"
    if observation.state == "exited":
        return f"its workload gave no report, because {observation.detail.rstrip('.')}"
    return "its workload was removed, so try again"
