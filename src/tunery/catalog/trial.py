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
from tunery.core.settings import Settings
from tunery.families.architecture import Architecture
from tunery.families.family import layer_kind
from tunery.memory.dimensions import Dimensions
from tunery.schemas.model_trials import RUN_SECONDS, ModelTrial, TrialReport
from tunery.schemas.models import HARDWARE_PROFILES, CatalogEntry
from tunery.weights import linear_modules

WAIT_SECONDS = 600  # for a machine, and for its image
_PREFIX = "trial-"
_one_at_a_time = threading.Lock()  # each trial takes gigabytes of memory


class Trial:
    """The trial of one entry, whose files are in `folder`.

    It is not run if the operator `skipped` it, or if the `earlier` entry offers the same files in the same way.
    """

    def __init__(
        self, platform: Platform, entry: CatalogEntry, folder: Path, earlier: CatalogEntry | None, skipped: bool
    ) -> None:
        self._platform = platform
        self._entry = entry
        self._folder = folder
        self._architecture = Architecture.read(folder)
        self._skipped = skipped
        self._is_due = not (skipped or (earlier and _runs_alike(earlier, entry)))
        self._report = TrialReport(outcome="passed")

    def run(self) -> None:
        """Try the model unless that has been done, and raise `ApiError` unless it passes. This needs no weights."""
        if not self._is_due:
            return
        self._is_due = False
        trial = _describe(self._platform.settings, self._entry, self._folder)
        is_recurrent = Dimensions.read(self._folder).totals.state
        if is_recurrent and trial.vllm_command and trial.hardware_profile == "cpu" and trial.precision != "bfloat16":
            raise self._refusal("has linear attention, which vLLM on a CPU runs only with --precision bfloat16")
        self._report = _run(self._platform, trial)
        if self._report.outcome == "failed":
            raise self._refusal(self._report.reason)
        if self._report.outcome == "inconclusive":
            problem = f"{self._entry.id} could not be tried: {self._report.reason}"
            advice = "That says nothing about the model. To add it untried, set skip_trial (--skip-trial)."
            raise ApiError(503, f"{problem}. {advice}", code="trial_inconclusive")

    def check_weights(self) -> None:
        """Refuse a model whose real files lack a kind of layer that its copy trained."""
        in_files = set(map(layer_kind, linear_modules(self._folder)))
        if not in_files:
            raise self._refusal("has no linear layers under `layers`, which is where adapters go")
        if missing := sorted(set(self._report.trained_layers) - in_files):
            raise self._refusal(f"has no weights named {missing[0]}, so a job's checkpoints would not fit it")

    @property
    def warnings(self) -> list[str]:
        """What the operator should know about the model once it is added."""
        warnings = []
        if not self._architecture.is_listed:
            warnings.append(f"{self._architecture.model_type} is not a listed family, so Tunery is not tested with it.")
        if self._skipped:
            warnings.append(f"{self._entry.id} was added untried, so a job or a request may be the first to fail.")
        return warnings + self._report.warnings

    def _refusal(self, problem: str) -> ApiError:
        message = f"source: {self._entry.source} ({self._architecture.model_type}) {problem}."
        return ApiError(400, message, "source", "model_not_supported")


def may_be_running(workload_name: str) -> bool:
    """Return whether this is a trial that some server may still be waiting for."""
    return workload_name.startswith(_PREFIX) and time.time() < int(workload_name.split("-")[1])


def _runs_alike(earlier: CatalogEntry, entry: CatalogEntry) -> bool:
    """Return whether a trial would be the same for both."""
    deciding = {"source", "revision", "chat_template", "context_length", "hardware_profile", "precision"}
    return earlier.model_dump(include=deciding) == entry.model_dump(include=deciding)


def _describe(settings: Settings, entry: CatalogEntry, folder: Path) -> ModelTrial:
    embedded_serves = capacity.engine_for(settings, entry, shared=True) == "embedded"
    vllm_samples = capacity.samples_with_vllm(settings, entry)
    return ModelTrial(
        folder=folder.absolute(),
        chat_template=entry.chat_template,
        context_length=entry.context_length,
        hardware_profile=entry.hardware_profile,
        precision=entry.hardware.dtype,
        vllm_command=settings.vllm_command if vllm_samples or not embedded_serves else None,
        embedded_serves=embedded_serves,
    )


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
