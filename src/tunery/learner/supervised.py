"""Supervised learning: steps of a LoRA adapter that lower the cross-entropy of given tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunery.learner.likelihood import likelihood
from tunery.learner.lora_state import LoraState
from tunery.learner.passes import split_into_passes
from tunery.learner.types import MaskedTokens, count_sampled
from tunery.schemas.estimates import shared_length


@dataclass
class SupervisedReport:
    """How well the model predicts some sequences. Loss and accuracy are means over the `tokens` that are trained on."""

    tokens: int
    loss: float = 0
    accuracy: float = 0
    gradient_norm: float = 0


class SupervisedLearner(LoraState):
    """Trains an adapter to predict the marked tokens of the sequences that it is given."""

    def step(
        self, sequences: Sequence[MaskedTokens], on_progress: Callable[[], None] = lambda: None
    ) -> SupervisedReport:
        """Learn from the sequences. The report measures the weights as they were before the step."""
        self._optimizer.zero_grad()
        report = self.measure(sequences, on_progress)
        report.gradient_norm = self._apply_gradients()
        self.version += 1
        return report

    def measure(self, sequences: Sequence[MaskedTokens], on_progress: Callable[[], None]) -> SupervisedReport:
        """Return the loss and accuracy on the sequences. If gradients are enabled, also run the backward passes."""
        report = SupervisedReport(count_sampled(sequences))
        groups = _group_by_prefix(sequences)
        ordered = [sequence for group in groups for sequence in group]
        token_ids = ([sequence.token_ids for sequence in group] for group in groups)
        hardware = self._model.hardware
        for indices in split_into_passes(
            token_ids, hardware.training_tokens, self._shares_prefixes, hardware.largest_pass
        ):
            logprobs, is_top = likelihood(self._model, [ordered[index] for index in indices])
            loss = -logprobs.sum() / report.tokens
            if not loss.isfinite():
                raise FloatingPointError("the loss is not finite")
            if loss.requires_grad:
                loss.backward()
            report.loss += loss.item()
            report.accuracy += is_top.sum().item() / report.tokens
            on_progress()
        return report


def _group_by_prefix(sequences: Sequence[MaskedTokens]) -> list[list[MaskedTokens]]:
    """Group sequences whose first halves are the same, as a conversation's answers or questions on one document are."""
    groups: list[list[MaskedTokens]] = []
    for sequence in sorted(sequences, key=lambda sequence: sequence.token_ids):
        if not groups or 2 * shared_length([groups[-1][-1].token_ids, sequence.token_ids]) < len(sequence.token_ids):
            groups.append([])
        groups[-1].append(sequence)
    return groups
