"""A supervised job's steps, which train on the assistant's turns in the tenant's conversations."""

import time
from collections.abc import Iterable
from statistics import fmean

from tunery.datasets.rows import Row
from tunery.datasets.store import RowStore
from tunery.learner.steps.supervised import SupervisedLearner
from tunery.learner.steps.types import MaskedTokens, count_sampled
from tunery.runner.training.batches import batch_indices
from tunery.runner.training.method import Outcome
from tunery.runner.training.pool import JobAdapter
from tunery.runner.training.sft_examples import sft_examples
from tunery.runner.training.stopwatch import Stopwatch
from tunery.schemas.attempts import JobSpec

VALIDATION_ROWS_AT_ONCE = 64


class Supervised:
    """The `Method` of a supervised job."""

    def __init__(self, spec: JobSpec, adapter: JobAdapter, files: dict[str, RowStore], stopwatch: Stopwatch) -> None:
        self.learner = SupervisedLearner(adapter.pool, spec.hyperparameters)
        self._spec = spec
        self._model = adapter.model
        self._files = files
        self._stopwatch = stopwatch

    def train(self, step: int) -> Outcome:
        started = time.monotonic()
        rows = self._files["training_file"]
        indices = batch_indices(len(rows), self._spec.hyperparameters.batch_size, self._spec.seed, step)
        examples, sizes = self._tokenize(rows[index] for index in indices)
        with self._stopwatch.timing("learning"):
            report = self.learner.step(examples)
        self._stopwatch.end_supervised_round("training", sizes)
        metrics = {"train_loss": report.loss, "train_mean_token_accuracy": report.accuracy}
        data = {
            "train_tokens": report.tokens,
            "gradient_norm": report.gradient_norm,
            "seconds": round(time.monotonic() - started, 3),
        }
        return Outcome(f"loss {report.loss:.3f}", metrics | data, metrics, tokens=report.tokens)

    def validate(self, step: int) -> Outcome | None:
        rows = list(self._files.get("validation_file", []))
        if not rows:
            return None
        reports = []
        all_sizes = []
        for first in range(0, len(rows), VALIDATION_ROWS_AT_ONCE):
            examples, sizes = self._tokenize(rows[first : first + VALIDATION_ROWS_AT_ONCE])
            all_sizes += sizes
            with self._stopwatch.timing("learning"):
                reports.append(self.learner.measure(examples))
        self._stopwatch.end_supervised_round("validation", all_sizes)
        tokens = [report.tokens for report in reports]
        loss = fmean([report.loss for report in reports], tokens)
        accuracy = fmean([report.accuracy for report in reports], tokens)
        metrics = {"full_valid_loss": loss, "full_valid_mean_token_accuracy": accuracy}
        return Outcome(f"validation loss {loss:.3f}", metrics, metrics)

    def finish(self) -> None:
        """Do nothing: a supervised job has no grader whose failures could end it."""

    def stop(self) -> None:
        """Do nothing: a supervised job does not work ahead."""

    def _tokenize(self, rows: Iterable[Row]) -> tuple[list[MaskedTokens], list[tuple[int, int]]]:
        """Return all the rows' examples, and for each row its number of tokens and how many are trained on."""
        model = self._model
        examples = []
        sizes = []
        for row in rows:
            row_examples = sft_examples(
                row.conversation, model.tokenizer, model.entry, self._spec.hyperparameters.thinking
            )
            examples += row_examples
            sizes.append((len(row_examples[-1].token_ids), count_sampled(row_examples)))
        return examples, sizes
