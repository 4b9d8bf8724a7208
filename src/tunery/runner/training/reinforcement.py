"""A reinforcement job's steps: sample, grade and learn, over one task or several."""

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tunery.datasets.rows import Row
from tunery.datasets.store import RowStore
from tunery.engine.attempt import Attempt
from tunery.engine.model import LoadedModel
from tunery.engine.sampling import Sampling
from tunery.environments.hosts import open_environment
from tunery.graders.scorers import open_scorer
from tunery.learner.grpo import Learner
from tunery.learner.recipes import has_signal
from tunery.learner.types import Outcome
from tunery.memory.serving import VllmPlan
from tunery.runner.inputs import job_host
from tunery.runner.rollouts import vllm_sampler
from tunery.runner.rollouts.grading import GradedGroup, Grading, OpenTask
from tunery.runner.rollouts.sampler import Sampler, sample
from tunery.runner.scoring import GraderHealth
from tunery.runner.sizing import is_open_ended
from tunery.runner.training import reports
from tunery.runner.training.batches import interleave, row_at
from tunery.runner.training.stopwatch import Stopwatch
from tunery.schemas.attempts import EventReport, JobSpec
from tunery.schemas.cards import Card
from tunery.schemas.rollouts import Split


class Reinforcement:
    def __init__(
        self,
        attempt: Attempt,
        spec: JobSpec,
        stack: ExitStack,
        model: LoadedModel,
        start: Path | None,
        files: dict[str, RowStore],
        stopwatch: Stopwatch,
        on_progress: Callable[[], None],
        vllm_plan: VllmPlan | None = None,
        card: Card | None = None,
    ) -> None:
        self._attempt, self._spec, self._settings = attempt, spec, spec.hyperparameters
        self._stopwatch, self._on_progress = stopwatch, on_progress
        self._host = host = job_host(attempt, spec)
        self._tasks = [
            OpenTask(
                task,
                files[task.param("training_file")],
                files.get(task.param("validation_file")),
                stack.enter_context(open_scorer(task.grader, host)),
                stack.enter_context(open_scorer(task.evaluation_grader, host)) if task.evaluation_grader else None,
                stack.enter_context(open_environment(task.environment, host, task.graders)),
            )
            for task in spec.tasks
        ]
        self.trainee = Learner(model, self._settings, spec.seed, start, corrects=bool(spec.vllm_command))
        sampler = self._open_sampler(stack, model, vllm_plan, card)
        # One thread for the whole job, since a grader's worker dies with the thread that started it.
        grader_thread = stack.enter_context(ThreadPoolExecutor(1))
        self._grading = Grading(model, sampler, self._settings.thinking, grader_thread, stopwatch, on_progress)

    def train(self, step: int) -> Outcome:
        started, settings, seed = time.monotonic(), self._settings, self._spec.seed
        self._host.progress.update(global_step=step - 1, max_steps=self._spec.total_steps or 0)
        turns = interleave([each.task.weight for each in self._tasks], settings.batch_size, step)
        rows = [(task := self._tasks[n], task.training[row_at(len(task.training), seed, place)]) for n, place in turns]
        draw = random.Random(f"{seed}/step/{step}")
        sampled = chosen = self._sample(rows, draw)
        if settings.sampling_rounds > 1:
            sampled, chosen = self._replace_those_without_signal(sampled, draw)
        self._store(step, "training", sampled)
        version = self.trainee.version
        rollouts = [
            [each.rollout(version, score) for each, score in zip(g.samples, g.scores, strict=True)] for g in chosen
        ]
        with self._stopwatch.timing("learning"):
            report = self.trainee.step(rollouts, self._on_progress)
        learned = [
            g.samples
            for g in chosen
            if report.updated and (settings.kl_coef or settings.overlong_tokens or has_signal(g.scores))
        ]
        self._stopwatch.end_round("training", [group.samples for group in sampled], learned)
        return reports.trained(step, sampled, settings.grader_error_score, report, time.monotonic() - started)

    def validate(self, step: int) -> Outcome | None:
        if not (rows := [(task, row) for task in self._tasks for row in task.validation or []]):
            return None
        self._host.progress.update(global_step=max(0, step - 1), max_steps=self._spec.total_steps or 0)
        # Only the first validation can end the job: it spares a broken grader a long run of timeouts.
        unproven = {task: GraderHealth() for task in self._tasks if not step}
        greedy, groups = Sampling(self._settings.max_completion_tokens, temperature=0), []
        for group in self._grading.groups("validation_file", rows, 1, greedy):
            if not group.replies[0].error:
                unproven.pop(group.task, None)
            if health := unproven.get(group.task):
                health.observe(group.replies, group.where)
            groups.append(self._scored(group))
        self._stopwatch.end_round("validation", [group.samples for group in groups])
        self._store(step, "validation", groups)
        return reports.validated(step, groups, self._settings.grader_error_score)

    def finish(self) -> None:
        for task in self._tasks:
            task.health.check()

    def _open_sampler(self, stack: ExitStack, model: LoadedModel, plan: VllmPlan | None, card: Card | None) -> Sampler:
        if program := self._spec.vllm_command:
            longest_prompt = None if is_open_ended(self._spec) else self._spec.longest_prompt
            engine = vllm_sampler.running(
                program, model, self.trainee, self._settings, self._on_progress, longest_prompt, plan, card
            )
            try:
                return stack.enter_context(engine).sample
            except vllm_sampler.NotStartedError as error:
                problem = str(error)
            except FileNotFoundError:
                problem = "The job's vLLM did not start, because it is not installed."
            message = f"{problem} The slower sampler is used."
            self._attempt.post("events", EventReport(key="no-vllm", level="warn", message=message))
        return partial(sample, model)

    def _sample(self, rows: Sequence[tuple[OpenTask, Row]], draw: random.Random) -> list[GradedGroup]:
        settings, groups = self._settings, []
        sampling = Sampling(settings.max_completion_tokens, settings.temperature, seed=draw.getrandbits(62))
        for group in self._grading.groups("training_file", rows, settings.group_size, sampling):
            group.task.health.observe(group.replies, group.where)
            group.task.sameness.observe(group.row.fingerprint, [answer.text for answer in group.answers])
            groups.append(self._scored(group))
        return groups

    def _replace_those_without_signal(
        self, batch: list[GradedGroup], draw: random.Random
    ) -> tuple[list[GradedGroup], list[GradedGroup]]:
        """DAPO's dynamic sampling. It gives all that were sampled, and those to learn from."""
        sampled, chosen = list(batch), [group for group in batch if has_signal(group.scores)]
        lacking = Counter(group.task for group in batch if not has_signal(group.scores))
        for _ in range(1, self._settings.sampling_rounds):
            rows = [(g.task, g.task.training[draw.randrange(len(g.task.training))]) for g in batch if lacking[g.task]]
            for group in self._sample(rows, draw) if rows else []:
                sampled.append(group)
                if lacking[group.task] and has_signal(group.scores):
                    lacking[group.task] -= 1
                    chosen.append(group)
        return sampled, chosen

    def _scored(self, group: GradedGroup) -> GradedGroup:
        error_score = self._settings.grader_error_score
        group.scores = [reply.score(error_score) for reply in group.replies]
        group.evaluation_score = group.evaluation.score(error_score) if group.evaluation else None
        return group

    def _store(self, step: int, split: Split, groups: list[GradedGroup]) -> None:
        for each in reports.rollout_reports(step, split, groups):
            self._attempt.post("rollouts", each)
