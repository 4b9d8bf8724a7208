"""The training loop: sample, grade, learn, validate, checkpoint."""

import random
import shutil
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from tunery.answers import AnswerReader, Layout
from tunery.datasets.rows import Row
from tunery.engine.attempt import Attempt
from tunery.engine.choice import Sampling
from tunery.engine.model import load_model
from tunery.graders.python import Grader
from tunery.graders.sandbox import Reply
from tunery.runner.inputs import fetch_folder, fetch_rows, open_grader
from tunery.runner.learner import Learner
from tunery.runner.reports import Trained, no_signal_event, step_events
from tunery.runner.sampler import Sample, sample
from tunery.runner.scoring import GraderHealth, Tally
from tunery.schemas.attempts import CHECKPOINT_FILES, JobSpec, Manifest
from tunery.schemas.models import ADAPTER_FILES

NO_SIGNAL_STEPS = 5


def train(attempt: Attempt, spec: JobSpec) -> None:
    with open_grader(spec) as grader:
        Training(attempt, spec, grader).run()


def batch_indices(rows: int, batch_size: int, seed: int, step: int) -> list[int]:
    """The rows of a step, counted from 1. Epochs follow on from each other, so no batch is ever short."""
    places = range((step - 1) * batch_size, step * batch_size)
    return [_epoch_order(rows, seed, place // rows)[place % rows] for place in places]


@lru_cache(maxsize=2)
def _epoch_order(rows: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/epoch/{epoch}").sample(range(rows), rows)


class Training:
    """All randomness follows from the seed and the step, so a resumed job goes as an unbroken one would."""

    def __init__(self, attempt: Attempt, spec: JobSpec, grader: Grader) -> None:
        self._attempt = attempt
        self._spec = spec
        self._hyperparameters = spec.hyperparameters
        self._grader = grader
        self._layout = Layout.of(spec.base_model, spec.hyperparameters.thinking)
        self._health = GraderHealth()
        self._rows = fetch_rows(attempt, spec)
        self._model = load_model(spec.base_model)
        start = fetch_folder(attempt, "start", ADAPTER_FILES) if spec.warm_start else None
        self._learner = Learner(self._model, spec.hyperparameters, spec.seed, start)
        if spec.checkpoint_step:
            self._learner.restore(fetch_folder(attempt, "checkpoint", CHECKPOINT_FILES), spec.checkpoint_step)

    def run(self) -> None:
        total, first = self._spec.total_steps or 0, self._learner.version + 1
        if first == 1 and self._spec.has_validation:
            # Only this validation can end the job: it spares a broken grader a long run of timeouts.
            self._report(0, None, self._validate(GraderHealth()))
        tokens, saved_at = self._spec.trained_tokens, time.monotonic()
        for step in range(first, total + 1):
            trained = self._train(step)
            tokens += trained.report.trained_tokens
            due = step == total or step % self._hyperparameters.eval_interval == 0
            valid = self._validate(None) if due and self._spec.has_validation else None
            self._report(step, trained, valid)
            # Equal scores after some learning are what success looks like, so only an unmoved adapter counts.
            if step == min(NO_SIGNAL_STEPS, total) and not self._learner.has_learned:
                self._attempt.post("events", no_signal_event(step))
            if step == total:
                self._health.check()
            if due or time.monotonic() - saved_at >= self._spec.checkpoint_seconds:
                self._checkpoint(step, trained.tally, valid, tokens)
                saved_at = time.monotonic()

    def _train(self, step: int) -> Trained:
        started, settings = time.monotonic(), self._hyperparameters
        rows = self._rows["training_file"]
        batch = [rows[at] for at in batch_indices(len(rows), settings.batch_size, self._spec.seed, step)]
        seed = random.Random(f"{self._spec.seed}/step/{step}").getrandbits(62)
        sampling = Sampling(settings.max_completion_tokens, settings.temperature, seed=seed)
        tally, samples, groups = Tally(settings.grader_error_score), [], []
        for row, graded in self._sample_and_grade(batch, settings.group_size, sampling):
            where = f"training_file, line {row.line}"
            self._health.observe([reply for _, reply in graded], where)
            samples += [answer for answer, _ in graded]
            groups.append([answer.rollout(self._learner.version, tally.add(r, where)) for answer, r in graded])
        report = self._learner.step(groups, self._attempt.progress)
        return Trained(samples, tally, report, time.monotonic() - started)

    def _validate(self, health: GraderHealth | None) -> Tally:
        tally = Tally(self._hyperparameters.grader_error_score)
        greedy = Sampling(self._hyperparameters.max_completion_tokens, temperature=0)
        for row, [(_, reply)] in self._sample_and_grade(self._rows["validation_file"], 1, greedy):
            where = f"validation_file, line {row.line}"
            tally.add(reply, where)
            if health and tally.errors == len(tally.scores):
                health.observe([reply], where)
        return tally

    def _sample_and_grade(
        self, rows: Sequence[Row], count: int, sampling: Sampling
    ) -> Iterator[tuple[Row, list[tuple[Sample, Reply]]]]:
        prompts = [self._model.tokenizer.render(row.messages, self._hyperparameters.thinking) for row in rows]
        answers = sample(self._model, [p for p in prompts for _ in range(count)], sampling, self._attempt.progress)
        for row in rows:
            graded, item = [], row.item
            for _ in range(count):
                answer = next(answers)
                parts = AnswerReader(self._layout).read(answer.text, last=True)
                finish_reason = "length" if answer.truncated else "stop"
                reply = self._grader.grade(parts.content, item, finish_reason, parts.reasoning)
                graded.append((answer, reply))
                self._attempt.progress()
            yield row, graded

    def _report(self, step: int, trained: Trained | None, valid: Tally | None) -> None:
        for event in step_events(step, self._spec.total_steps or 0, trained, valid):
            self._attempt.post("events", event)

    def _checkpoint(self, step: int, trained: Tally, valid: Tally | None, tokens: int) -> None:
        folder = Path("outputs")
        self._learner.save(folder)
        for name in CHECKPOINT_FILES:
            self._attempt.upload(f"{step}/{name}", folder / name)
        shutil.rmtree(folder)
        means = {"train_mean_reward": trained.mean, "full_valid_mean_reward": valid.mean if valid else None}
        metrics = {name: mean for name, mean in means.items() if mean is not None}
        self._attempt.post("checkpoints", Manifest(step=step, metrics=metrics, trained_tokens=tokens))
