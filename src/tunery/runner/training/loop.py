"""The training loop: learn, validate, report, checkpoint."""

import signal
import threading
import time
from contextlib import ExitStack
from typing import Any, Protocol

from tunery.engine.attempt import Attempt
from tunery.learner.lora_state import Trainee
from tunery.learner.types import Outcome, StepDroppedError
from tunery.runner.inputs import fetch_folder, fetch_rows
from tunery.runner.training.checkpointing import Checkpointer
from tunery.runner.training.loading import load_within_memory
from tunery.runner.training.stopwatch import Stopwatch
from tunery.runner.training.supervised import Supervision
from tunery.schemas.attempts import CHECKPOINT_FILES, EventReport, JobSpec, Manifest, Result
from tunery.schemas.models import ADAPTER_FILES


def train(attempt: Attempt, spec: JobSpec) -> Result:
    told_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())
    with ExitStack() as stack:
        try:
            finished = Training(attempt, spec, stack, told_to_stop).run()
        except StepDroppedError:  # before the first step
            finished = False
    return Result() if finished else Result(preempted=True) if told_to_stop.is_set() else Result(paused=True)


class Method(Protocol):
    @property
    def trainee(self) -> Trainee: ...
    def train(self, step: int) -> Outcome: ...
    def validate(self, step: int) -> Outcome | None: ...
    def finish(self) -> None:
        """Raises if the job should not count as a success."""


class Training:
    """All randomness follows from the seed and the step, so a resumed job goes as an unbroken one would."""

    def __init__(self, attempt: Attempt, spec: JobSpec, stack: ExitStack, told_to_stop: threading.Event) -> None:
        self._attempt, self._spec, self._told_to_stop = attempt, spec, told_to_stop
        self._stopwatch = Stopwatch(attempt.started)
        self._checkpointer = Checkpointer(attempt, self._stopwatch)
        self._trainee: Trainee | None = None
        self._droppable = True
        files = {name: fetch_rows(attempt, name, dataset) for name, dataset in spec.files.items()}
        model, plan, card = load_within_memory(attempt, spec)
        if plan and card and not plan.vllm:
            spec = spec.model_copy(update={"vllm_command": None})
        start = fetch_folder(attempt, "start", ADAPTER_FILES) if spec.warm_start else None
        self._method: Method
        if spec.tasks:
            from tunery.runner.training.reinforcement import Reinforcement

            self._method = Reinforcement(
                attempt,
                spec,
                stack,
                model,
                start,
                files,
                self._stopwatch,
                self._progress,
                plan.vllm if plan else None,
                card,
            )
        elif spec.external:
            from tunery.runner.training.trainer_steps import External

            self._method = External(attempt, spec, model, start, self._progress)
        else:
            self._method = Supervision(spec, model, start, files, self._stopwatch, self._progress)
        stack.callback(self._checkpointer.wait)  # however the job ends, what it has saved is committed first
        self._trainee = self._method.trainee
        if spec.checkpoint_step:
            self._trainee.restore(fetch_folder(attempt, "checkpoint", CHECKPOINT_FILES), spec.checkpoint_step)

    def run(self) -> bool:
        """Whether it reached the last step. Otherwise it has stopped, with all that it learned in a checkpoint."""
        method, settings, total = self._method, self._spec.hyperparameters, self._spec.total_steps or 0
        first, self._attempt.unbilled = method.trainee.version + 1, False
        if first == 1:
            if self._wants_pause():
                return False
            self._report(0, [method.validate(0)])
        tokens, saved_at, unsaved = self._spec.trained_tokens, time.monotonic(), list[Outcome | None]()
        for step in range(first, total + 1):
            if not unsaved and self._wants_pause():
                return False
            due = step == total or not all(
                step % every for every in (settings.eval_interval, settings.review_every or total)
            )
            try:
                self._droppable, began = True, time.monotonic()
                trained = method.train(step)
            except StepDroppedError:
                if unsaved:
                    self._checkpoint(step - 1, unsaved, tokens, time.monotonic() - began)
                return False
            self._droppable = False
            tokens, unsaved = tokens + trained.tokens, [trained, method.validate(step) if due else None]
            self._report(step, unsaved)
            if step == total:
                method.finish()
            self._checkpointer.check()
            # Asked after the report, since that is what raises an alarm.
            pausing = self._wants_pause()
            if due or pausing or time.monotonic() - saved_at >= self._spec.checkpoint_seconds:
                # A review's pause, and a trainer's next step, both follow from the commit.
                awaited = pausing or self._spec.external or step == total or not step % (settings.review_every or total)
                self._checkpoint(step, unsaved, tokens, in_background=not awaited)
                saved_at, unsaved = time.monotonic(), []
        return True

    def _wants_pause(self) -> bool:
        self._attempt.beat()
        return self._attempt.pausing or self._told_to_stop.is_set()

    def _progress(self) -> None:
        self._attempt.progress()
        if self._told_to_stop.is_set() and self._droppable and not (self._trainee and self._trainee.changing):
            raise StepDroppedError

    def _report(self, step: int, outcomes: list[Outcome | None]) -> None:
        """What the graders printed and how they failed, then the step's one `metrics` event."""
        if not (told := list(filter(None, outcomes))):
            return
        for event in (event for outcome in told for event in outcome.events):
            self._attempt.post("events", event)
        total = self._spec.total_steps or 0
        data: dict[str, Any] = {"step": step, "total_steps": total}
        for outcome in told:
            data = _merged(data, outcome.data)
        message = f"Step {step}/{total}: {', '.join(outcome.summary for outcome in told)}"
        work = self._stopwatch.report()
        self._attempt.post(
            "events", EventReport(key=f"metrics-{step}", type="metrics", message=message, data=data, work=work)
        )

    def _checkpoint(
        self, step: int, outcomes: list[Outcome | None], tokens: int, dropped: float = 0, in_background: bool = False
    ) -> None:
        metrics = {name: mean for outcome in filter(None, outcomes) for name, mean in outcome.metrics.items()}
        manifest = Manifest(step=step, metrics=metrics, trained_tokens=tokens, dropped_seconds=dropped)
        self._checkpointer.save(self._method.trainee, manifest, in_background)


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Training and validation have only `tasks` and `judge_tokens` in common."""
    both = first.keys() & second.keys()
    return (
        first
        | second
        | {k: _merged(first[k], second[k]) if isinstance(first[k], dict) else first[k] + second[k] for k in both}
    )
