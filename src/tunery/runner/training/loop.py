"""The training loop: learn, validate, report, checkpoint. The job's training pool does the computing."""

import signal
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any

from tunery.engine.attempt import Attempt
from tunery.learner.steps.grpo import Learner
from tunery.learner.steps.supervised import SupervisedLearner
from tunery.runner.inputs import choose_held_out, fetch_rows, split_files
from tunery.runner.training.checkpointing import Checkpointer
from tunery.runner.training.external import External
from tunery.runner.training.method import Method, Outcome, StepDroppedError
from tunery.runner.training.not_finite import not_finite_error
from tunery.runner.training.pool import open_adapter
from tunery.runner.training.reinforcement import Reinforcement
from tunery.runner.training.stopwatch import Stopwatch
from tunery.runner.training.supervised import Supervised
from tunery.schemas.attempts import EventReport, JobSpec, Manifest, Result


def train(attempt: Attempt, spec: JobSpec) -> Result:
    """Train until the last step, a pause, or preemption: this machine or the pool's is being taken back."""
    preempted = attempt.preempted
    signal.signal(signal.SIGTERM, lambda *_: preempted.set())
    with ExitStack() as stack, suppress(StepDroppedError):  # that error gets this far only before the first step
        training = Training(attempt, spec, stack, preempted)
        try:
            if training.run():
                return Result()
        except FloatingPointError as problem:
            return Result(error=not_finite_error(spec, problem, training.has_learned))
    return Result(preempted=True) if preempted.is_set() else Result(paused=True)


class Training:
    """One attempt at a job. All randomness follows from the seed and the step, so resuming changes no result."""

    def __init__(self, attempt: Attempt, spec: JobSpec, stack: ExitStack, preempted: threading.Event) -> None:
        self._attempt = attempt
        self._spec = spec
        self._preempted = preempted
        self._stopwatch = Stopwatch(attempt.started)
        self._checkpointer = Checkpointer(attempt, self._stopwatch)
        self._learner: Learner | SupervisedLearner | None = None  # `_progress` is called before there is one
        self._droppable = True  # whether preemption may abandon the work in progress
        files = {name: fetch_rows(attempt, name, dataset) for name, dataset in spec.files.items()}
        files = split_files(files, choose_held_out(attempt, spec, files))
        adapter = open_adapter(attempt, spec, self._progress, preempted.set)
        self._pool = self._stopwatch.pool = adapter.pool
        self._method: Method
        if spec.tasks:
            self._method = Reinforcement(attempt, spec, stack, adapter, files, self._stopwatch, self._progress)
        elif spec.external:
            self._method = External(attempt, spec, adapter, self._progress)
        else:
            self._method = Supervised(spec, adapter, files, self._stopwatch)
        stack.callback(self._checkpointer.wait)  # however the job ends, what it has saved is committed first
        self._learner = self._method.learner
        self._learner.version = spec.checkpoint_step or 0

    @property
    def has_learned(self) -> bool:
        """Whether the optimiser has ever changed the weights. A step with no signal leaves them as they are."""
        return self._pool.version > 0

    def run(self) -> bool:
        """Run the remaining steps. Return False if the job stopped early, with all it had learned in a checkpoint."""
        method = self._method
        settings = self._spec.hyperparameters
        total = self._spec.total_steps or 0
        self._attempt.start_billing()
        if self._spec.checkpoint_step is None:
            if self._must_stop():
                return False
            if baseline := method.validate(0):
                self._report(0, [baseline])
        tokens = self._spec.trained_tokens
        saved_at = time.monotonic()
        unsaved: list[Outcome] = []  # the latest step's outcomes, until a checkpoint has that step
        for step in range(method.learner.version + 1, total + 1):
            if not unsaved and self._must_stop():
                return False
            self._droppable = True
            began = self._billing_clock()
            try:
                trained = method.train(step)
            except StepDroppedError:
                self._droppable = False
                self._pool.abandon()
                method.stop()
                if unsaved:
                    self._checkpoint(step - 1, unsaved, tokens, self._billing_clock() - began)
                return False
            self._droppable = False
            tokens += trained.tokens
            unsaved = [trained]
            ends_or_reviews = step == total or step % (settings.review_every or total) == 0
            validates = ends_or_reviews or step % settings.eval_interval == 0
            if validates and (validated := method.validate(step)):
                unsaved.append(validated)
            self._report(step, unsaved)
            if step == total:
                method.finish()
            self._checkpointer.check()
            # This comes after the report, since a report can raise an alarm that pauses the job.
            stopping = self._must_stop()
            if stopping:
                method.stop()
            if validates or stopping or time.monotonic() - saved_at >= self._spec.checkpoint_seconds:
                # A pause for review, and a trainer's next step, both follow from the commit, so they wait for it.
                awaited = stopping or self._spec.external or ends_or_reviews
                self._checkpoint(step, unsaved, tokens, in_background=not awaited)
                saved_at = time.monotonic()
                unsaved = []
            if stopping:
                return step == total
        return True

    def _billing_clock(self) -> float:
        """Read the clock for a dropped step: the job's share of a shared pool's time, or else real time.

        The share is without samplings, because the pool itself leaves those of later steps out of a checkpoint's bill.
        """
        return self._pool.operation_seconds if self._spec.compute == "shared" else time.monotonic()

    def _must_stop(self) -> bool:
        """Ask the control plane now whether the job is to pause. Preemption also stops it."""
        self._attempt.send_heartbeat()
        return self._attempt.pausing or self._preempted.is_set()

    def _progress(self) -> None:
        """Record that the job is not hung. After preemption, abandon the step as soon as that is safe."""
        self._attempt.progress()
        if self._preempted.is_set() and self._droppable and not (self._learner and self._learner.mid_update):
            raise StepDroppedError

    def _report(self, step: int, outcomes: list[Outcome]) -> None:
        """Post what the graders printed and how they failed, then the step's one `metrics` event."""
        total = self._spec.total_steps or 0
        data: dict[str, Any] = {"step": step, "total_steps": total}
        for outcome in outcomes:
            for event in outcome.events:
                self._attempt.post("events", event)
            data = _merged(data, outcome.data)
        message = f"Step {step}/{total}: {', '.join(outcome.summary for outcome in outcomes)}"
        work = self._stopwatch.report()
        self._attempt.post(
            "events", EventReport(key=f"metrics-{step}", type="metrics", message=message, data=data, work=work)
        )

    def _checkpoint(
        self, step: int, outcomes: list[Outcome], tokens: int, dropped_seconds: float = 0, in_background: bool = False
    ) -> None:
        metrics = {name: mean for outcome in outcomes for name, mean in outcome.metrics.items()}
        manifest = Manifest(step=step, metrics=metrics, trained_tokens=tokens, dropped_seconds=dropped_seconds)
        self._checkpointer.save(self._pool, manifest, in_background)


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Merge training's and validation's data. They share only `tasks`, which merges, and `judge_tokens`, which adds."""
    merged = first | second
    for key in first.keys() & second.keys():
        merged[key] = _merged(first[key], second[key]) if isinstance(first[key], dict) else first[key] + second[key]
    return merged
