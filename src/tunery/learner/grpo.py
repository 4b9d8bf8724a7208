"""The learner: groups of scored rollouts in, one step of a LoRA adapter out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tunery.engine.model import LoadedModel
from tunery.learner.lora_state import Trainee
from tunery.learner.loss import Loss
from tunery.learner.recipes import group_advantages
from tunery.learner.trees import passes
from tunery.learner.types import Group, Rollout, StepReport
from tunery.schemas.hyperparameters import Hyperparameters, Recipe


class Learner(Trainee):
    """`corrects` is for rollouts from another engine, whose arithmetic differs from the learner's."""

    def __init__(
        self,
        model: LoadedModel,
        hyperparameters: Hyperparameters,
        seed: int,
        start: Path | None = None,
        corrects: bool = False,
    ) -> None:
        super().__init__(model, hyperparameters, seed, start)
        self._settings = hyperparameters
        self._loss = Loss(self.policy, model, hyperparameters, corrects)
        self._scaled: bool | None = None

    def adjust(self, learning_rate: float, recipe: Recipe, scaled: bool | None) -> None:
        """For the steps from here on. The optimiser keeps its state."""
        self._settings, self._scaled = self._settings.model_copy(update={"recipe": recipe}), scaled
        self._loss.follow(recipe)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate

    def step(self, groups: Sequence[Group], on_progress: Callable[[], None] = lambda: None) -> StepReport:
        """Learn from the groups. If none has a better and a worse rollout, the weights stay as they are.

        `on_progress` is called between passes, and may raise while `changing` is false.
        """
        settings = self._settings
        scored = [[r for r in group if r.score is not None and any(r.sampled)] for group in groups]
        relative = [group_advantages(group, settings, self._scaled) for group in scored]
        without_signal = sum(not any(group) for group in relative)
        counted = [
            [pair for pair in zip(*each, strict=True) if not (settings.mask_truncated and pair[0].truncated)]
            for each in zip(scored, relative, strict=True)
        ]
        tokens = sum(sum(rollout.sampled) for group in counted for rollout, _ in group)
        # A rollout with no advantage adds only its KL term, but it stays in the denominator.
        useful = [[pair for pair in group if pair[1] or settings.kl_coef] for group in counted]
        self._optimizer.zero_grad()
        if not any(advantage for group in useful for _, advantage in group):
            self.version += 1
            return StepReport(False, 0.0, 0.0, without_signal, tokens)
        batches = self._batches(useful, on_progress)
        losses, norms, measured = [], [], defaultdict[str, list[tuple[float, int]]](list)
        for _ in range(settings.updates_per_step):
            self._optimizer.zero_grad()
            self.policy.train()
            for inputs in batches:
                loss, measures = self._loss.share(inputs, sum(map(len, scored)), tokens)
                loss.backward()
                losses.append(loss.item())
                for name, value in measures.items():
                    measured[name].append((value, int(inputs["tool_mask"].sum())))
                on_progress()
            self.policy.eval()
            self.changing = True
            norms.append(self._update())
        self.version, self.changing = self.version + 1, False
        means = {name: sum(v * n for v, n in pairs) / sum(n for _, n in pairs) for name, pairs in measured.items()}
        return StepReport(True, sum(losses) / len(norms), sum(norms) / len(norms), without_signal, tokens, **means)

    def _batches(
        self, groups: list[list[tuple[Rollout, float]]], on_progress: Callable[[], None]
    ) -> list[dict[str, Any]]:
        batches, hardware = [], self._model.hardware
        for stale in (False, True):
            alike = [[pair for pair in group if (pair[0].policy_version != self.version) == stale] for group in groups]
            pairs, sequences = [pair for group in alike for pair in group], [[r.token_ids for r, _ in g] for g in alike]
            for numbers in passes(sequences, hardware.training_tokens, self._loss.packs, hardware.largest_pass):
                batches.append(self._loss.batch([pairs[n][0] for n in numbers], [pairs[n][1] for n in numbers], stale))
                on_progress()
        return batches
