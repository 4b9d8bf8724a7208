"""Reinforcement learning with GRPO and its variants: groups of scored rollouts in, one step of a LoRA adapter out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tunery.engine.model import LoadedModel
from tunery.learner.lora_state import LoraState
from tunery.learner.loss import Loss
from tunery.learner.passes import split_into_passes
from tunery.learner.recipes import group_advantages
from tunery.learner.types import Group, Rollout, StepReport
from tunery.schemas.hyperparameters import Hyperparameters, Recipe


class Learner(LoraState):
    """Trains an adapter on scored rollouts.

    Set `corrects_mismatch` if another engine, such as vLLM, samples the rollouts. Its arithmetic differs from the
    learner's, so each token is then weighted by the ratio of the two probabilities (importance sampling).
    """

    def __init__(
        self,
        model: LoadedModel,
        hyperparameters: Hyperparameters,
        seed: int,
        warm_start: Path | None = None,
        corrects_mismatch: bool = False,
    ) -> None:
        super().__init__(model, hyperparameters, seed, warm_start)
        self._settings = hyperparameters
        self._loss = Loss(self.policy, model, hyperparameters, corrects_mismatch)
        self._scale_rewards: bool | None = None

    def adjust(self, learning_rate: float, recipe: Recipe, scale_rewards: bool | None) -> None:
        """Change these settings for the steps from here on. The optimiser keeps its state."""
        self._settings = self._settings.model_copy(update={"recipe": recipe})
        self._scale_rewards = scale_rewards
        self._loss.set_recipe(recipe)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate

    def step(self, groups: Sequence[Group], on_progress: Callable[[], None] = lambda: None) -> StepReport:
        """Learn from the groups. If no group has a better and a worse rollout, the weights stay as they are.

        `on_progress` is called between passes. It may raise to abandon the step, unless `mid_update` is true.
        """
        settings = self._settings
        rollout_count = tokens = without_signal = 0
        trainable = []  # for each group, the rollouts that add to the loss, with their advantages
        for group in groups:
            scored = [rollout for rollout in group if rollout.score is not None and any(rollout.sampled)]
            advantages = group_advantages(scored, settings, self._scale_rewards)
            rollout_count += len(scored)
            without_signal += not any(advantages)
            pairs = []
            for rollout, advantage in zip(scored, advantages, strict=True):
                if settings.mask_truncated and rollout.truncated:
                    continue
                # A rollout with no advantage adds only its KL term, but it stays in the loss's denominator.
                tokens += sum(rollout.sampled)
                if advantage or settings.kl_coef:
                    pairs.append((rollout, advantage))
            trainable.append(pairs)
        self._optimizer.zero_grad()
        if not any(advantage for pairs in trainable for _, advantage in pairs):
            self.version += 1
            return StepReport(False, 0.0, 0.0, without_signal, tokens)

        batches = self._batches(trainable, on_progress)
        losses = []
        norms = []
        batch_metrics = defaultdict[str, list[tuple[float, int]]](list)  # by name: each batch's mean and its tokens
        for _ in range(settings.updates_per_step):
            self._optimizer.zero_grad()
            for inputs in batches:
                loss, metrics = self._loss.batch_loss(inputs, rollout_count, tokens)
                loss.backward()
                losses.append(loss.item())
                for name, mean in metrics.items():
                    batch_metrics[name].append((mean, int(inputs["tool_mask"].sum())))
                on_progress()
            self.mid_update = True
            norms.append(self._apply_gradients())
        self.version += 1
        self.mid_update = False
        means = {
            name: sum(mean * count for mean, count in parts) / sum(count for _, count in parts)
            for name, parts in batch_metrics.items()
        }
        return StepReport(True, sum(losses) / len(norms), sum(norms) / len(norms), without_signal, tokens, **means)

    def _batches(
        self, groups: list[list[tuple[Rollout, float]]], on_progress: Callable[[], None]
    ) -> list[dict[str, Any]]:
        """Return the loss's inputs for each pass. Stale rollouts, from older weights, get passes of their own."""
        hardware = self._model.hardware
        batches = []
        for stale in (False, True):
            chosen = [[pair for pair in group if (pair[0].policy_version != self.version) == stale] for group in groups]
            pairs = [pair for group in chosen for pair in group]
            sequences = [[rollout.token_ids for rollout, _ in group] for group in chosen]
            for indices in split_into_passes(
                sequences, hardware.training_tokens, self._shares_prefixes, hardware.largest_pass
            ):
                rollouts, advantages = zip(*(pairs[index] for index in indices), strict=True)
                batches.append(self._loss.batch(rollouts, advantages, stale))
                on_progress()
        return batches
