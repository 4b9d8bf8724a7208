"""A supervised job's steps: the cross-entropy of the assistant's tokens."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch

from tunery.datasets.rows import Row
from tunery.datasets.store import RowStore
from tunery.engine.model import LoadedModel
from tunery.learner.fused import fused
from tunery.learner.likelihood import likelihood
from tunery.learner.lora_state import Trainee
from tunery.learner.trees import passes
from tunery.learner.types import Masked, Outcome
from tunery.runner.training.batches import batch_indices
from tunery.runner.training.sft_examples import lessons
from tunery.runner.training.stopwatch import Stopwatch
from tunery.schemas.attempts import JobSpec
from tunery.schemas.estimates import shared_length

ROWS_AT_ONCE = 64  # in validation


@dataclass
class Fit:
    """Means over the tokens that are taught."""

    tokens: int
    loss: float = 0
    accuracy: float = 0
    gradient_norm: float = 0


class Imitator(Trainee):
    def step(self, sequences: Sequence[Masked], on_progress: Callable[[], None] = lambda: None) -> Fit:
        self._optimizer.zero_grad()
        self.policy.train()
        fit = self.measure(sequences, on_progress)
        self.policy.eval()
        fit.gradient_norm = self._update()
        self.version += 1
        return fit

    def measure(self, sequences: Sequence[Masked], on_progress: Callable[[], None]) -> Fit:
        """Where gradients are on, it adds the loss's."""
        fit, groups = Fit(sum(sum(each.sampled) for each in sequences)), _alike(sequences)
        ordered, shares = [each for group in groups for each in group], bool(fused(self._model))
        hardware = self._model.hardware
        token_ids = ([each.token_ids for each in group] for group in groups)
        for numbers in passes(token_ids, hardware.training_tokens, shares, hardware.largest_pass):
            logprobs, hits = likelihood(self._model, [ordered[number] for number in numbers])
            if (loss := -logprobs.sum() / fit.tokens).requires_grad:
                loss.backward()
            fit.loss += loss.item()
            fit.accuracy += hits.sum().item() / fit.tokens
            on_progress()
        return fit


def _alike(sequences: Sequence[Masked]) -> list[list[Masked]]:
    """Groups those that are mostly the same, as a conversation's answers or questions on one document are."""
    groups: list[list[Masked]] = []
    for each in sorted(sequences, key=lambda each: each.token_ids):
        if not groups or 2 * shared_length([groups[-1][-1].token_ids, each.token_ids]) < len(each.token_ids):
            groups.append([])
        groups[-1].append(each)
    return groups


class Supervision:
    def __init__(
        self,
        spec: JobSpec,
        model: LoadedModel,
        start: Path | None,
        files: dict[str, RowStore],
        stopwatch: Stopwatch,
        on_progress: Callable[[], None],
    ) -> None:
        self.trainee = Imitator(model, spec.hyperparameters, spec.seed, start)
        self._spec, self._model, self._files = spec, model, files
        self._stopwatch, self._on_progress = stopwatch, on_progress

    def train(self, step: int) -> Outcome:
        started, rows, size = time.monotonic(), self._files["training_file"], self._spec.hyperparameters.batch_size
        taught = self._lessons(rows[at] for at in batch_indices(len(rows), size, self._spec.seed, step))
        with self._stopwatch.timing("learning"):
            fit = self.trainee.step([each for row in taught for each in row], self._on_progress)
        self._stopwatch.end_lessons("training", list(map(_size, taught)))
        metrics = {"train_loss": fit.loss, "train_mean_token_accuracy": fit.accuracy}
        data = {
            "train_tokens": fit.tokens,
            "gradient_norm": fit.gradient_norm,
            "seconds": round(time.monotonic() - started, 3),
        }
        return Outcome(f"loss {fit.loss:.3f}", metrics | data, metrics, tokens=fit.tokens)

    def validate(self, step: int) -> Outcome | None:
        if not (rows := list(self._files.get("validation_file", []))):
            return None
        fits, sizes = [], list[tuple[int, int]]()
        for first in range(0, len(rows), ROWS_AT_ONCE):
            sizes += map(_size, taught := self._lessons(rows[first : first + ROWS_AT_ONCE]))
            with self._stopwatch.timing("learning"), torch.no_grad():
                fits.append(self.trainee.measure([each for row in taught for each in row], self._on_progress))
        self._stopwatch.end_lessons("validation", sizes)
        tokens = [fit.tokens for fit in fits]
        loss, accuracy = fmean([fit.loss for fit in fits], tokens), fmean([fit.accuracy for fit in fits], tokens)
        metrics = {"full_valid_loss": loss, "full_valid_mean_token_accuracy": accuracy}
        return Outcome(f"validation loss {loss:.3f}", metrics, metrics)

    def finish(self) -> None:
        """It has no grader whose failure could end it."""

    def _lessons(self, rows: Iterable[Row]) -> list[list[Masked]]:
        model, thinking = self._model, self._spec.hyperparameters.thinking
        return [lessons(row.conversation, model.tokenizer, model.entry, thinking) for row in rows]


def _size(row: Sequence[Masked]) -> tuple[int, int]:
    return len(row[-1].token_ids), sum(sum(each.sampled) for each in row)
