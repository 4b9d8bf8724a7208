"""Reinforcement learning with GRPO and its variants: groups of scored rollouts in, one step of a LoRA adapter out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from statistics import fmean

from tunery.learner.steps.data import in_requests, schema_index, to_datum
from tunery.learner.steps.recipes import group_advantages
from tunery.learner.steps.types import Group, Rollout, StepReport, Trainable
from tunery.schemas.hyperparameters import Hyperparameters, Recipe
from tunery.schemas.pool_operations import Datum, Forward, ForwardBackward, JsonSchema, OptimStep, RecipeLoss


class Learner:
    """Trains an adapter on scored rollouts.

    Set `corrects_mismatch` if another engine, such as vLLM, samples the rollouts. Its arithmetic differs from the
    learner's, so each token is then weighted by the ratio of the two probabilities (importance sampling).

    A stale rollout is one that older weights sampled. By default those weights are its old policy, against which its
    ratios are clipped. With `reweights_stale`, the step's first weights stay the old policy, and the same importance
    sampling makes up the difference. That is the decoupled PPO loss. It keeps a narrow range for clipping, such as
    GSPO's, from clipping every stale token.
    """

    def __init__(
        self,
        adapter: Trainable,
        hyperparameters: Hyperparameters,
        corrects_mismatch: bool = False,
        reweights_stale: bool = False,
    ) -> None:
        self.version = 0  # how many steps it has taken, including those that changed nothing
        self.mid_update = False  # whether the weights may be between two versions, and so must not be saved
        self._adapter = adapter
        self._settings = hyperparameters
        self._corrects_mismatch = corrects_mismatch
        self._reweights_stale = reweights_stale
        self._learning_rate = hyperparameters.learning_rate * hyperparameters.learning_rate_multiplier
        self._scale_rewards: bool | None = None

    def adjust(self, learning_rate: float, recipe: Recipe, scale_rewards: bool | None) -> None:
        """Change these settings for the steps from here on. The optimiser keeps its state."""
        self._settings = self._settings.model_copy(update={"recipe": recipe})
        self._learning_rate = learning_rate
        self._scale_rewards = scale_rewards

    def step(self, groups: Sequence[Group]) -> StepReport:
        """Learn from the groups. If no group has a better and a worse rollout, the weights stay as they are."""
        settings = self._settings
        rollout_count = tokens = without_signal = 0
        data = []
        is_stale = []  # for each datum
        schemas: list[JsonSchema] = []
        for group in groups:
            scored = [rollout for rollout in group if rollout.score is not None and any(rollout.sampled)]
            advantages = group_advantages(scored, settings, self._scale_rewards)
            rollout_count += len(scored)
            without_signal += not any(advantages)
            for rollout, advantage in zip(scored, advantages, strict=True):
                if settings.mask_truncated and rollout.truncated:
                    continue
                # A rollout with no advantage adds only its KL term, but it stays in the loss's denominator.
                tokens += sum(rollout.sampled)
                if advantage or settings.kl_coef:
                    data.append(self._datum(rollout, advantage, schemas))
                    is_stale.append(rollout.policy_version != self.version)
        if not any(datum.advantage for datum in data):
            self.version += 1
            return StepReport(False, 0.0, 0.0, without_signal, tokens)

        reweights_stale = self._reweights_stale and any(is_stale)
        loss = RecipeLoss(
            recipe=settings.recipe,
            kl_coef=settings.kl_coef,
            max_completion_tokens=settings.max_completion_tokens,
            corrects_mismatch=self._corrects_mismatch or reweights_stale,
            step_rollouts=rollout_count,
            step_tokens=tokens,
        )
        mean_loss, norm, metrics = self._update(list(in_requests(data)), schemas, loss)
        report = StepReport(True, mean_loss, norm, without_signal, tokens, **metrics)
        if not reweights_stale:
            return report
        # Only fresh rollouts show how far the sampler's arithmetic is off.
        fresh = [datum for datum, stale in zip(data, is_stale, strict=True) if not stale and self._corrects_mismatch]
        return replace(report, sampler_mismatch=_mismatch(fresh), stale_mismatch=_mismatch(compress(data, is_stale)))

    def _datum(self, rollout: Rollout, advantage: float, schemas: list[JsonSchema]) -> Datum:
        logprobs = list(compress(rollout.logprobs, rollout.sampled))
        datum = to_datum(rollout, sampler_logprobs=logprobs)
        datum.advantage = advantage
        datum.schema_index = schema_index(rollout.schema, schemas)
        if rollout.policy_version != self.version and not self._reweights_stale:
            datum.values["old_logprobs"] = logprobs
        return datum

    def _update(
        self, parts: list[list[Datum]], schemas: list[JsonSchema], loss: RecipeLoss
    ) -> tuple[float, float, dict[str, float]]:
        """Make the step's updates. Return the means of their losses, of their gradients' norms and of each metric."""
        temperature = self._settings.temperature
        for data in parts if loss.kl_coef else []:
            scored = self._adapter.forward(Forward(data=data, schemas=schemas, temperature=temperature, reference=True))
            for datum, logprobs in zip(data, scored.logprobs, strict=True):
                datum.values["reference_logprobs"] = logprobs
        total_loss = 0.0
        norms = []
        metrics = defaultdict[str, list[float]](list)
        target_counts = []
        for _ in range(self._settings.updates_per_step):
            for data in parts:
                request = ForwardBackward(data=data, schemas=schemas, temperature=temperature, loss=loss)
                scored = self._adapter.forward_backward(request)
                # The first update's logprobs are the old policy's for the step's later updates.
                for datum, logprobs in zip(data, scored.logprobs, strict=True):
                    datum.values.setdefault("old_logprobs", logprobs)
                total_loss += scored.loss
                target_counts.append(sum(map(len, scored.logprobs)))
                for name, mean in scored.metrics.items():
                    metrics[name].append(mean)
            self.mid_update = True
            norms.append(self._adapter.optim_step(OptimStep(learning_rate=self._learning_rate)).gradient_norm)
        self.version += 1
        self.mid_update = False
        means = {name: fmean(values, target_counts) for name, values in metrics.items()}
        return total_loss / len(norms), fmean(norms), means


def _mismatch(data: Iterable[Datum]) -> float | None:
    """Return the mean gap between the sampler's logprobs and the old policy's, or None if there are no data."""
    gaps = [
        abs(old - sampled)
        for datum in data
        for old, sampled in zip(datum.values["old_logprobs"], datum.values["sampler_logprobs"], strict=True)
    ]
    return fmean(gaps) if gaps else None
