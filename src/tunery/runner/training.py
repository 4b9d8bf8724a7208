"""The training loop: sample, grade, learn, validate, checkpoint."""

import random
import shutil
import signal
import threading
import time
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

from tunery.engine.attempt import Attempt
from tunery.engine.choice import Sampling
from tunery.engine.model import load_model
from tunery.graders.scorers import open_scorer
from tunery.runner.grading import SAMPLES_AT_ONCE, GradedGroup, Grading
from tunery.runner.inputs import fetch_folder, fetch_rows, job_host
from tunery.runner.learner import Learner
from tunery.runner.reports import Trained, Validated, rollout_reports, step_events
from tunery.runner.scoring import GraderHealth, Sameness, Tally
from tunery.runner.stopwatch import Stopwatch
from tunery.schemas.attempts import CHECKPOINT_FILES, JobSpec, Manifest, Result
from tunery.schemas.models import ADAPTER_FILES
from tunery.schemas.rollouts import Split


def train(attempt: Attempt, spec: JobSpec) -> Result:
    told_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())
    with ExitStack() as stack:
        finished = Training(attempt, spec, stack, told_to_stop).run()
    return Result() if finished else Result(preempted=True) if told_to_stop.is_set() else Result(paused=True)


class _StepDroppedError(Exception):
    """The machine is being taken back, and the rest of this step may not fit in the time that is left."""


def batch_indices(rows: int, batch_size: int, seed: int, step: int) -> list[int]:
    """The rows of a step, counted from 1. Epochs follow on from each other, so no batch is ever short."""
    places = range((step - 1) * batch_size, step * batch_size)
    return [_epoch_order(rows, seed, place // rows)[place % rows] for place in places]


@lru_cache(maxsize=2)
def _epoch_order(rows: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/epoch/{epoch}").sample(range(rows), rows)


class Training:
    """All randomness follows from the seed and the step, so a resumed job goes as an unbroken one would."""

    def __init__(self, attempt: Attempt, spec: JobSpec, stack: ExitStack, told_to_stop: threading.Event) -> None:
        self._told_to_stop = told_to_stop
        self._droppable = False
        self._attempt = attempt
        self._stopwatch = Stopwatch(attempt.started)
        self._spec = spec
        self._hyperparameters = spec.hyperparameters
        self._health = GraderHealth()
        # Enough prompts that a run of one label in a classification task is not taken for a collapse.
        self._sameness = Sameness(fewest=16, most=32)
        self._host = host = job_host(attempt, spec)
        scorer = stack.enter_context(open_scorer(spec.grader, host))
        self._independent = spec.evaluation_grader and stack.enter_context(open_scorer(spec.evaluation_grader, host))
        self._rows = {name: fetch_rows(attempt, name, dataset) for name, dataset in spec.files.items()}
        model = load_model(spec.base_model)
        self._grading = Grading(model, spec.hyperparameters.thinking, scorer, self._progress, self._stopwatch)
        start = fetch_folder(attempt, "start", ADAPTER_FILES) if spec.warm_start else None
        self._learner = Learner(model, spec.hyperparameters, spec.seed, start)
        if spec.checkpoint_step:
            self._learner.restore(fetch_folder(attempt, "checkpoint", CHECKPOINT_FILES), spec.checkpoint_step)

    def run(self) -> bool:
        """Whether it reached the last step. Otherwise it has stopped, with all that it learned in a checkpoint."""
        settings, total, first = self._hyperparameters, self._spec.total_steps or 0, self._learner.version + 1
        self._host.progress.update(global_step=first - 1, max_steps=total)
        self._attempt.unbilled = False
        if first == 1:
            if self._wants_pause():
                return False
            # Only this validation can end the job: it spares a broken grader a long run of timeouts.
            self._report(0, None, self._validate(0, GraderHealth()))
        tokens, saved_at, saved = self._spec.trained_tokens, time.monotonic(), True
        for step in range(first, total + 1):
            if saved and self._wants_pause():
                return False
            self._host.progress["global_step"] = step - 1
            try:
                self._droppable, began = True, time.monotonic()
                trained = self._train(step)
            except _StepDroppedError:
                if not saved:
                    self._checkpoint(step - 1, trained.tally, None, tokens, time.monotonic() - began)
                return False
            finally:
                self._droppable = False
            tokens += trained.report.trained_tokens
            due = step == total or not all(
                step % every for every in (settings.eval_interval, settings.review_every or total)
            )
            self._report(step, trained, valid := self._validate(step, None) if due else None)
            if step == total:
                self._health.check()
            # Asked after the report, since that is what raises an alarm.
            if saved := due or self._wants_pause() or time.monotonic() - saved_at >= self._spec.checkpoint_seconds:
                self._checkpoint(step, trained.tally, valid, tokens)
                saved_at = time.monotonic()
        return True

    def _wants_pause(self) -> bool:
        self._attempt.beat()
        return self._attempt.pausing or self._told_to_stop.is_set()

    def _progress(self) -> None:
        """Within a step this is called only before the weights change."""
        self._attempt.progress()
        if self._droppable and self._told_to_stop.is_set():
            raise _StepDroppedError

    def _train(self, step: int) -> Trained:
        started, settings = time.monotonic(), self._hyperparameters
        rows = self._rows["training_file"]
        batch = [rows[at] for at in batch_indices(len(rows), settings.batch_size, self._spec.seed, step)]
        seed = random.Random(f"{self._spec.seed}/step/{step}").getrandbits(62)
        sampling = Sampling(settings.max_completion_tokens, settings.temperature, seed=seed)
        tally, groups = Tally(settings.grader_error_score), []
        for group in self._grading.groups("training_file", batch, settings.group_size, sampling, tally):
            self._health.observe(group.replies, group.where)
            self._sameness.observe(group.row.fingerprint, [answer.text for answer in group.answers])
            groups.append(group)
        self._store(step, "training", groups)
        version = self._learner.version
        rollouts = [
            [each.rollout(version, score) for each, score in zip(g.samples, g.scores, strict=True)] for g in groups
        ]
        with self._stopwatch.timing("learning"):
            report = self._learner.step(rollouts, self._progress)
        learned = len(groups) - (0 if settings.kl_coef and report.updated else report.groups_without_signal)
        self._stopwatch.end_round("training", [group.samples for group in groups], learned)
        return Trained(groups, tally, report, self._sameness.share, time.monotonic() - started)

    def _validate(self, step: int, health: GraderHealth | None) -> Validated | None:
        if not (rows := list(self._rows.get("validation_file", []))):
            return None
        settings, sameness, groups, worked = self._hyperparameters, Sameness(fewest=8, most=len(rows)), [], False
        tally, greedy = Tally(settings.grader_error_score), Sampling(settings.max_completion_tokens, temperature=0)
        for group in self._grading.groups("validation_file", rows, 1, greedy, tally):
            if health and not (worked := worked or not group.replies[0].error):
                health.observe(group.replies, group.where)
            sameness.observe(group.row.fingerprint, [group.answers[0].text])
            groups.append(group)
        with self._stopwatch.timing("grading"):
            independent = self._evaluate(groups)
        self._stopwatch.end_round("validation", [group.samples for group in groups])
        self._store(step, "validation", groups)
        return Validated(tally, independent, sameness.share)

    def _evaluate(self, groups: list[GradedGroup]) -> Tally | None:
        if not self._independent:
            return None
        tally = Tally(self._hyperparameters.grader_error_score)
        for first in range(0, len(groups), SAMPLES_AT_ONCE):
            some = groups[first : first + SAMPLES_AT_ONCE]
            for group, (reply,) in zip(
                some, self._independent.score_many([(g.answers, g.row.item) for g in some]), strict=True
            ):
                group.evaluation_score = tally.add(reply, group.where)
            self._attempt.progress()
        return tally

    def _store(self, step: int, split: Split, groups: list[GradedGroup]) -> None:
        for reports in rollout_reports(step, split, groups):
            self._attempt.post("rollouts", reports)

    def _report(self, step: int, trained: Trained | None, valid: Validated | None) -> None:
        for event in step_events(step, self._spec.total_steps or 0, trained, valid) if trained or valid else []:
            event.work = self._stopwatch.report() if event.type == "metrics" else None
            self._attempt.post("events", event)

    def _checkpoint(self, step: int, trained: Tally, valid: Validated | None, tokens: int, dropped: float = 0) -> None:
        folder = Path("outputs")
        with self._stopwatch.timing("saving"):
            self._learner.save(folder)
            for name in CHECKPOINT_FILES:
                self._attempt.upload(f"{step}/{name}", folder / name)
        shutil.rmtree(folder)
        means = {"train_mean_reward": trained.mean, **(valid.means if valid else {})}
        metrics = {name: mean for name, mean in means.items() if mean is not None}
        seconds = self._stopwatch.take("saving")
        manifest = Manifest(step=step, metrics=metrics, trained_tokens=tokens, dropped_seconds=dropped, seconds=seconds)
        self._attempt.post("checkpoints", manifest)
