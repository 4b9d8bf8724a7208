"""A reinforcement job's steps: sample, grade and learn, over one task or several.

Each step is sampled and graded on a thread of its own, which may start up to `max_staleness` steps early. Everything
else happens on the job's main thread, when the step is reached: checking the graders' health, reporting and learning.
"""

import math
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from tunery.datasets.rows import Row
from tunery.datasets.store import RowStore
from tunery.engine.attempt import Attempt
from tunery.engine.tokens import SamplingParams
from tunery.environments.backends import open_environment
from tunery.learner.steps.grpo import Learner
from tunery.learner.steps.recipes import has_signal
from tunery.runner.inputs import job_host
from tunery.runner.rollouts.episodes import EpisodeSampler
from tunery.runner.rollouts.grader_workers import GraderWorkers, TaskGrader
from tunery.runner.rollouts.grading import GradedGroup, GroupSampler, OpenTask, Purpose
from tunery.runner.rollouts.sampler import PoolSampler
from tunery.runner.rollouts.timed_pool import TimedPool
from tunery.runner.scoring import GraderHealth
from tunery.runner.training import reports
from tunery.runner.training.batches import interleave, row_at
from tunery.runner.training.method import Outcome
from tunery.runner.training.pool import JobAdapter
from tunery.runner.training.row_warnings import row_warnings
from tunery.runner.training.run_ahead import Prefetched, Versions, steps_to_start
from tunery.runner.training.staleness_advice import ServiceTime, StalenessAdvice, StepTime
from tunery.runner.training.stopwatch import Stopwatch
from tunery.schemas.attempts import EventReport, JobSpec
from tunery.schemas.calls import Call, CallReply
from tunery.schemas.estimates import Round
from tunery.schemas.rollouts import Split
from tunery.schemas.tasks import Task


class Reinforcement:
    """The `Method` of a reinforcement job. Its graders and environments run until `stop`, or until `stack` closes."""

    def __init__(
        self,
        attempt: Attempt,
        spec: JobSpec,
        stack: ExitStack,
        adapter: JobAdapter,
        files: dict[str, RowStore],
        stopwatch: Stopwatch,
        on_progress: Callable[[], None],
    ) -> None:
        self._attempt = attempt
        self._spec = spec
        self._settings = settings = spec.hyperparameters
        self._total_steps = spec.total_steps or 0
        self._adapter = adapter
        self._stopwatch = stopwatch
        self._on_progress = on_progress
        self._versions = Versions(adapter.pool.version)
        self._advice = StalenessAdvice(settings, self._total_steps)
        self._service_times: list[ServiceTime] = []  # for each task's environment
        self._under_way: dict[tuple[int, Split], Prefetched[GradedGroup]] = {}
        self.learner = Learner(
            adapter.pool, settings, corrects_mismatch=not adapter.created.exact_sampler, reweights_stale=True
        )

        self._running = stack.enter_context(ExitStack())
        self._running.callback(self._join_threads)  # last, once all that they wait for has been given up
        self._timed_pool = TimedPool(adapter.pool)
        self._sampler = PoolSampler(self._timed_pool, adapter.model, adapter.created.sampling_tokens)
        self._host = job_host(attempt, spec)
        self._tasks = [self._open_task(task, files, stack) for task in spec.tasks]
        graders = [grader for task in self._tasks for grader in (task.grader, task.evaluation_grader) if grader]
        self._workers = GraderWorkers(graders, self._host, self._call, settings.max_grader_workers)
        self._running.callback(self._workers.close)
        self._running.callback(self._timed_pool.close)
        stack.callback(self.stop)  # before the environments close
        self._group_sampler = GroupSampler(adapter.model, self._sampler, settings.thinking, self._workers)
        for task in self._tasks:
            for warning in row_warnings(task.task, task.training):
                attempt.post("events", warning)

    def train(self, step: int) -> Outcome:
        started = time.monotonic()
        busy_before = self._timed_pool.busy_seconds
        settings = self._settings
        sampled = []
        with self._waiting_for_groups():
            self._start_steps(step, has_learned=False)
            for group in self._read(step, "training"):
                group.task.health.observe(group.replies, group.location)
                group.task.same_answers.observe(group.row.fingerprint, [answer.shown for answer in group.answers])
                sampled.append(group)
        self._post_rollouts(step, "training", sampled)
        chosen = [group for group in sampled if group.is_chosen]
        rollouts = [
            [
                sample.rollout(self.learner.version - staleness, score)
                for sample, staleness, score in zip(group.samples, group.staleness, group.scores, strict=True)
            ]
            for group in chosen
        ]
        with self._stopwatch.timing("learning"):
            report = self.learner.step(rollouts)
        self._versions.add_step(self._adapter.pool.version)
        # With a KL or length penalty, even a group whose scores are equal goes through the learner.
        learned = [
            group.samples
            for group in chosen
            if report.updated and (settings.kl_coef or settings.overlong_tokens or has_signal(group.scores))
        ]
        measured = self._stopwatch.end_round(step, "training", [group.samples for group in sampled], learned)
        busy_seconds = self._timed_pool.busy_seconds - busy_before
        seconds = time.monotonic() - started
        self._start_steps(step, has_learned=True)
        times = {
            "seconds": seconds,
            "learner_wait_seconds": measured.sampling_seconds + measured.grading_seconds,
            "sampler_wait_seconds": seconds - busy_seconds,
        }
        outcome = reports.training_outcome(step, sampled, settings.grader_error_score, report, times)
        if advice := self._advice.after_step(self._step_time(measured, sampled)):
            outcome.events.append(advice)
        return outcome

    def validate(self, step: int) -> Outcome | None:
        rows = [(task, row) for task in self._tasks for row in task.validation or []]
        if not rows:
            return None
        # The first validation ends the job if a grader has never worked, rather than wait through a long run of its
        # timeouts. Later validations never end it.
        unproven = {task: GraderHealth() for task in self._tasks if not step}
        greedy = SamplingParams(self._settings.max_completion_tokens, temperature=0)
        purpose = Purpose(step, "validation", self._trainer_state(step))
        groups = []
        # The learner waits meanwhile, so every answer is from this step's weights.
        with self._waiting_for_groups():
            self._under_way[step, "validation"] = Prefetched(self._scored_groups(purpose, rows, 1, greedy))
            for group in self._read(step, "validation"):
                if not group.replies[0].error:
                    unproven.pop(group.task, None)
                if health := unproven.get(group.task):
                    health.observe(group.replies, group.location)
                groups.append(group)
        self._stopwatch.end_round(step, "validation", [group.samples for group in groups])
        self._pop_least_seconds()  # to leave the validation out of the advice
        self._post_rollouts(step, "validation", groups)
        return reports.validation_outcome(step, groups, self._settings.grader_error_score)

    def finish(self) -> None:
        for task in self._tasks:
            task.health.check()

    def stop(self) -> None:
        """Abandon all sampling and grading that is under way."""
        self._running.close()

    def _open_task(self, task: Task, files: dict[str, RowStore], stack: ExitStack) -> OpenTask:
        training = files[task.param("training_file")]
        validation = files.get(task.param("validation_file"))
        columns = training.columns | (validation.columns if validation else set())
        service_time = ServiceTime(self._host.call)
        self._service_times.append(service_time)
        host = replace(self._host, columns=columns, call=service_time.call)
        episodes = None
        if environment := stack.enter_context(open_environment(task.environment, host, task.graders)):
            episodes = EpisodeSampler(
                self._adapter.model,
                self._sampler,
                self._settings.thinking,
                environment,
                on_progress=self._attempt.progress,
            )
            self._running.enter_context(closing(episodes))
        return OpenTask(
            task,
            training,
            validation,
            TaskGrader(task.grader, columns),
            TaskGrader(task.evaluation_grader, columns) if task.evaluation_grader else None,
            episodes,
            schema=task.response_format.enforced_schema if task.response_format else None,
        )

    def _call(self, call: Call, step: int) -> CallReply:
        """Send a grader's call. Billing needs its step only if the job runs ahead, and an older server refuses it."""
        return self._attempt.call(call, step if self._settings.max_staleness else None)

    def _trainer_state(self, steps_done: int) -> dict[str, float]:
        """Return what reward functions get as `trainer_state`."""
        steps_in_epoch = sum(len(task.training) for task in self._tasks) / self._settings.batch_size
        return {
            "global_step": steps_done,
            "max_steps": self._total_steps,
            "epoch": steps_done / steps_in_epoch,
            "num_train_epochs": math.ceil(self._total_steps / math.ceil(steps_in_epoch)),
        }

    def _start_steps(self, step: int, has_learned: bool) -> None:
        for each in steps_to_start(step, has_learned, self._settings, self._total_steps):
            if (each, "training") not in self._under_way:
                self._under_way[each, "training"] = Prefetched(self._training_groups(each))

    def _read(self, step: int, split: Split) -> Iterator[GradedGroup]:
        """Yield the groups of a step that is under way, in order, as they are graded."""
        for group in self._under_way[step, split].read(self._on_progress):
            group.staleness = [self._versions.staleness(sample.version) for sample in group.samples]
            group.replies[0] = group.task.grader.after_load_output(group.replies[0])
            if group.evaluation and group.task.evaluation_grader:
                group.evaluation = group.task.evaluation_grader.after_load_output(group.evaluation)
            yield group
        self._under_way.pop((step, split)).join()

    def _join_threads(self) -> None:
        for groups in self._under_way.values():
            groups.join()

    @contextmanager
    def _waiting_for_groups(self) -> Iterator[None]:
        """Time a wait as sampling for as long as the pool has any of the job's answers, and otherwise as grading."""
        began = time.monotonic()
        busy_before = self._timed_pool.busy_seconds
        yield
        sampling_seconds = self._timed_pool.busy_seconds - busy_before
        self._stopwatch.add("sampling", sampling_seconds)
        self._stopwatch.add("grading", max(0, time.monotonic() - began - sampling_seconds))

    def _pop_least_seconds(self) -> float:
        return max(self._workers.pop_least_seconds(), *(each.pop_least_seconds() for each in self._service_times))

    def _step_time(self, measured: Round, groups: list[GradedGroup]) -> StepTime:
        least = self._pop_least_seconds()
        for task, count in Counter(group.task for group in groups).items():
            # An environment with no room for a second step's episodes plays one step after another in any case.
            if task.episodes and task.episodes.environment.episodes_at_once <= count * self._settings.group_size:
                least = max(least, measured.sampling_seconds + measured.grading_seconds)
        return StepTime(measured.sampling_seconds + measured.learning_seconds, measured.grading_seconds, least)

    def _training_groups(self, step: int) -> Iterator[GradedGroup]:
        """Yield all the groups that a step samples. This runs on the step's own thread.

        With `sampling_rounds` above 1, groups whose scores are all equal are not chosen, and are replaced with groups
        for other rows, as in DAPO's dynamic sampling.
        """
        settings = self._settings
        seed = self._spec.seed
        rng = random.Random(f"{seed}/step/{step}")
        purpose = Purpose(step, "training", self._trainer_state(step - 1))
        batch = []
        for index, position in interleave([task.task.weight for task in self._tasks], settings.batch_size, step):
            task = self._tasks[index]
            batch.append((task, task.training[row_at(len(task.training), seed, position)]))
        missing = Counter(task for task, _ in batch)
        rows = batch
        for round_number in range(settings.sampling_rounds):
            if round_number:
                rows = [(task, task.training[rng.randrange(len(task.training))]) for task, _ in batch if missing[task]]
            if not rows:
                break
            sampling = SamplingParams(settings.max_completion_tokens, settings.temperature, seed=rng.getrandbits(62))
            for group in self._scored_groups(purpose, rows, settings.group_size, sampling):
                is_wanted = settings.sampling_rounds == 1 or has_signal(group.scores)
                group.is_chosen = is_wanted and missing[group.task] > 0
                missing[group.task] -= group.is_chosen
                yield group

    def _scored_groups(
        self, purpose: Purpose, rows: Sequence[tuple[OpenTask, Row]], count: int, sampling: SamplingParams
    ) -> Iterator[GradedGroup]:
        error_score = self._settings.grader_error_score
        for group in self._group_sampler.groups(purpose, rows, count, sampling):
            group.scores = [reply.score(error_score) for reply in group.replies]
            group.evaluation_score = group.evaluation.score(error_score) if group.evaluation else None
            yield group

    def _post_rollouts(self, step: int, split: Split, groups: list[GradedGroup]) -> None:
        for report in reports.rollout_reports(step, split, groups):
            self._attempt.post("events" if isinstance(report, EventReport) else "rollouts", report)
