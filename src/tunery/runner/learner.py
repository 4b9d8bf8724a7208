"""The learner: groups of scored rollouts in, one update of a LoRA adapter out."""

import copy
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.utils.save_and_load import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file

from tunery.engine.model import LoadedModel
from tunery.runner.loss import Loss, shared_prefix_length
from tunery.runner.types import Group, Rollout, StepReport
from tunery.schemas.attempts import OPTIMIZER_STATE
from tunery.schemas.base import InvalidInputError
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import ADAPTER_WEIGHTS

MAX_GRADIENT_NORM = 1.0


def advantages(scores: Sequence[float]) -> list[float]:
    """Each score's distance from its group's mean, in standard deviations, as TRL computes it."""
    if len(set(scores)) < 2:
        return [0.0] * len(scores)
    mean, spread = statistics.fmean(scores), statistics.stdev(scores) + 1e-4
    return [(score - mean) / spread for score in scores]


class Learner:
    """Puts an adapter on `model`, in place, so that sampling from `model` follows the training."""

    def __init__(
        self, model: LoadedModel, hyperparameters: Hyperparameters, seed: int, start: Path | None = None
    ) -> None:
        self.version = 0
        self._entry = model.entry
        torch.manual_seed(seed)
        config = LoraConfig(
            r=hyperparameters.lora_rank,
            lora_alpha=hyperparameters.lora_alpha,
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        )
        self.policy: Any = get_peft_model(model.network, config)
        if start:
            self._load_adapter(start)
        self._weights = {name: w for name, w in self.policy.named_parameters() if w.requires_grad}
        self._kl = hyperparameters.kl_coef > 0
        self._loss = Loss(self.policy, model, hyperparameters)
        if self._entry.hardware.activation_checkpointing:
            model.network.activation_checkpointing_enable()
        self.policy.eval()
        self._optimizer = torch.optim.AdamW(
            self._weights.values(),
            lr=hyperparameters.learning_rate * hyperparameters.learning_rate_multiplier,
            weight_decay=0.0,
        )

    def step(self, groups: Sequence[Group], on_progress: Callable[[], None] = lambda: None) -> StepReport:
        """Learn from the groups. If none has a better and a worse rollout, the weights stay as they are."""
        scored = [[r for r in group if r.score is not None and any(r.sampled)] for group in groups]
        relative = [advantages([r.score or 0.0 for r in group]) for group in scored]
        without_signal = sum(not any(group) for group in relative)
        total = sum(map(len, scored))
        tokens = sum(sum(rollout.sampled) for group in scored for rollout in group)
        self._optimizer.zero_grad()
        updated = without_signal < len(groups)
        loss = norm = 0.0
        if updated:
            self.policy.train()
            for group, group_advantages in zip(scored, relative, strict=True):
                # A group with no advantage adds only its KL term, but it stays in the denominator.
                if self._kl or any(group_advantages):
                    for part in self._parts(group):
                        loss += self._backward(group[part], group_advantages[part], total)
                        on_progress()
            self.policy.eval()
            norm = self._update()
        self.version += 1
        return StepReport(updated, loss, norm, without_signal, tokens)

    def save(self, folder: Path) -> None:
        """Write a PEFT adapter folder, with the optimiser's state beside it."""
        config = copy.copy(self.policy.peft_config["default"])
        config.base_model_name_or_path, config.revision = self._entry.id, self._entry.revision
        config.inference_mode = True
        config.target_modules = sorted(config.target_modules)
        config.save_pretrained(str(folder))
        tensors = get_peft_model_state_dict(self.policy, save_embedding_layers=False)
        save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})
        state = self._optimizer.state_dict()["state"]
        flat = {f"{index}.{name}": value for index, values in state.items() for name, value in values.items()}
        save_file(flat, folder / OPTIMIZER_STATE)

    def restore(self, folder: Path, version: int) -> None:
        """Continue from what `save` wrote."""
        self._load_adapter(folder)
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, value in load_file(folder / OPTIMIZER_STATE).items():
            index, name = key.split(".")
            state.setdefault(int(index), {})[name] = value.clone()  # not a view of a file about to be removed
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": state})
        self.version = version

    def _load_adapter(self, folder: Path) -> None:
        set_peft_model_state_dict(self.policy, load_file(folder / ADAPTER_WEIGHTS))

    def _parts(self, group: Group) -> Iterator[slice]:
        """Cut a group into runs that each fit one backward pass."""
        if not group:
            return
        prefix = shared_prefix_length(group)
        shared = prefix if self._loss.packs else 0
        first, size = 0, shared
        for at, rollout in enumerate(group):
            own = len(rollout.token_ids) - shared
            if at > first and (not prefix or size + own > self._entry.hardware.training_tokens):
                yield slice(first, at)
                first, size = at, shared
            size += own
        yield slice(first, len(group))

    def _backward(self, rollouts: Sequence[Rollout], relative: Sequence[float], total: int) -> float:
        stale = any(rollout.policy_version != self.version for rollout in rollouts)
        inputs = self._loss.batch(rollouts, relative, stale)
        loss = self._loss.mean(inputs) * len(rollouts) / total
        loss.backward()
        return loss.item()

    def _update(self) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self._weights.values(), MAX_GRADIENT_NORM)
        if not norm.isfinite():
            raise InvalidInputError(
                "Training diverged: the gradient is not finite. Lower learning_rate.", "learning_rate"
            )
        self._optimizer.step()
        return norm.item()
