"""Computes TRL's GRPO losses, from the logprobs that `likelihood.py` gives.

Tensor names end in their axes: R rollouts, T tokens.
"""

from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

from tunery.engine.model import LoadedModel
from tunery.learner.likelihood import likelihood
from tunery.learner.paths import network_for
from tunery.learner.recipes import RECIPES
from tunery.learner.types import Rollout
from tunery.schemas.hyperparameters import Hyperparameters, Recipe

# TRL's names for its metrics, and the fields of `StepReport` that they fill.
_METRIC_NAMES = {
    "kl": "kl",
    "clip_ratio/region_mean": "clipped_share",
    "cispo_clip_ratio": "clipped_share",
    "sampling/sampling_logp_difference/mean": "sampler_mismatch",
}


class Loss(GRPOTrainer):
    """TRL's GRPOTrainer, used only for its loss. Its training loop, sampling and optimiser never run."""

    def __init__(
        self, policy: Any, model: LoadedModel, hyperparameters: Hyperparameters, corrects_mismatch: bool = False
    ) -> None:
        hardware = model.hardware
        super().__init__(
            model=policy,
            processing_class=model.tokenizer.hf_tokenizer,
            reward_funcs=lambda **_: [],
            train_dataset=Dataset.from_dict({"prompt": [""]}),
            args=GRPOConfig(
                output_dir=".",
                beta=0.0,
                temperature=hyperparameters.temperature,
                max_completion_length=hyperparameters.max_completion_tokens,
                # TRL's default sums the mismatch over an answer, and so drops whole answers for being long.
                vllm_importance_sampling_mode="token_truncate",
                router_aux_loss_coef=0.0,  # a mixture of experts keeps its router as it is
                use_cpu=hardware.device == "cpu",
                bf16=hardware.dtype == "bfloat16",
                report_to="none",
                **RECIPES[hyperparameters.recipe],
            ),
        )
        self.use_vllm = corrects_mismatch  # after __init__, this only switches the importance correction on
        # Given a KL penalty, GRPOTrainer would add a second PEFT adapter, which fails on some mixtures of experts.
        self.beta = hyperparameters.kl_coef
        with torch.no_grad():
            self._reference = network_for(model).adapter() if self.beta else None  # the adapter as it is at the start
        policy.training = True  # TRL reads this flag, and the layers have their own
        self.current_gradient_accumulation_steps = 1
        self._policy = policy
        self._loaded_model = model
        self._latest_logprobs_RT = torch.empty(0)  # set by `logprobs`

    def set_recipe(self, recipe: Recipe) -> None:
        """Change to another recipe's loss."""
        config: dict[str, Any] = {"epsilon": 0.2, "importance_sampling_level": "token"} | RECIPES[recipe]
        self.loss_type = config["loss_type"]
        self.importance_sampling_level = config["importance_sampling_level"]
        self.epsilon_low = config["epsilon"]
        self.epsilon_high = config.get("epsilon_high", self.epsilon_low)

    def batch(self, rollouts: Sequence[Rollout], advantages: Sequence[float], stale: bool) -> dict[str, Any]:
        """Return TRL's inputs for one pass. `stale` says that older weights than the current ones sampled the rollouts.

        Everything from the first sampled token on counts as the completion. `tool_mask` marks its sampled tokens.
        """
        with_starts = [(rollout, rollout.sampled.index(True)) for rollout in rollouts]

        def padded(
            rows: Sequence[Sequence[object]], dtype: torch.dtype = torch.long, side: str = "right"
        ) -> torch.Tensor:
            tensors = [torch.tensor(row, dtype=dtype) for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_side=side).to(self._policy.device)

        inputs: dict[str, Any] = {
            "rollouts": rollouts,
            "prompt_ids": padded([rollout.token_ids[:start] for rollout, start in with_starts], side="left"),
            "prompt_mask": padded([[1] * start for _, start in with_starts], side="left"),
            "completion_ids": padded([rollout.token_ids[start:] for rollout, start in with_starts]),
            "completion_mask": padded([[1] * (len(rollout.token_ids) - start) for rollout, start in with_starts]),
            "tool_mask": padded([rollout.sampled[start:] for rollout, start in with_starts]),
            "advantages": padded([advantages], torch.float32)[0],
            "sampling_per_token_logps": padded(
                [rollout.logprobs[start:] for rollout, start in with_starts], torch.float32
            ),
        }
        if stale:
            inputs["old_per_token_logps"] = inputs["sampling_per_token_logps"]
        if self.beta:
            with torch.no_grad():
                inputs["ref_per_token_logps"] = self.logprobs(inputs, self._reference)
        return inputs

    def logprobs(self, inputs: dict[str, Any], adapter: Any = None) -> torch.Tensor:
        """Return the sampled tokens' logprobs under the current weights, or else under `adapter`."""
        sampled_RT = inputs["tool_mask"].bool()
        logprobs, _ = likelihood(self._loaded_model, inputs["rollouts"], self.temperature, adapter)
        self._latest_logprobs_RT = logprobs.new_zeros(sampled_RT.shape).masked_scatter(sampled_RT, logprobs)
        return self._latest_logprobs_RT

    def batch_loss(
        self, inputs: dict[str, Any], step_rollouts: int, step_tokens: int
    ) -> tuple[torch.Tensor, dict[str, float]]:
        """Return this batch's part of the whole step's loss, and the metrics that TRL measured on the batch."""
        # The first update's logprobs stay in `inputs`, as the old policy's for the step's later updates.
        inputs.setdefault("old_per_token_logps", self.logprobs(inputs).detach())
        loss: torch.Tensor = self.compute_loss(self._policy, inputs | {"num_items_in_batch": torch.tensor(step_tokens)})
        logged = self._metrics["train"]
        metrics = {name: logged[trl_name][-1] for trl_name, name in _METRIC_NAMES.items() if trl_name in logged}
        logged.clear()  # only TRL's own loop would ever empty it
        if self.loss_type not in ("dapo", "cispo"):  # those two divide by the step's tokens already
            loss = loss * len(inputs["rollouts"]) / step_rollouts
        return loss, metrics

    def _get_per_token_logps_and_entropies(self, *_: Any, **__: Any) -> Any:
        """Give TRL the logprobs that `batch_loss` has just computed.

        The entropies are zeros. Entropy is measured when sampling instead, where it covers skipped groups too.
        """
        return self._latest_logprobs_RT, torch.zeros_like(self._latest_logprobs_RT), None
