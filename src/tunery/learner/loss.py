"""TRL's GRPO losses, on the fast path's log-probabilities where it covers the model.

Tensor names end in their axes: R rollouts, T tokens.
"""

from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer
from trl.trainer.utils import use_adapter

from tunery.engine.model import LoadedModel
from tunery.learner.fused import fused
from tunery.learner.likelihood import likelihood
from tunery.learner.recipes import RECIPES
from tunery.learner.types import Rollout
from tunery.schemas.hyperparameters import Hyperparameters, Recipe

_MEASURES = {
    "kl": "kl",
    "clip_ratio/region_mean": "clipped_share",
    "cispo_clip_ratio": "clipped_share",
    "sampling/sampling_logp_difference/mean": "sampler_mismatch",
}


class Loss(GRPOTrainer):
    """GRPOTrainer for its loss alone: its loop, sampling and optimiser are never used."""

    def __init__(
        self, policy: Any, model: LoadedModel, hyperparameters: Hyperparameters, corrects: bool = False
    ) -> None:
        hardware = model.hardware
        super().__init__(
            model=policy,
            processing_class=model.tokenizer.inner,
            reward_funcs=lambda **_: [],
            train_dataset=Dataset.from_dict({"prompt": [""]}),
            args=GRPOConfig(
                output_dir=".",
                beta=hyperparameters.kl_coef,
                temperature=hyperparameters.temperature,
                max_completion_length=hyperparameters.max_completion_tokens,
                # TRL's default drops a whole answer for its tokens' mismatch together, which grows with its length.
                vllm_importance_sampling_mode="token_truncate",
                use_cpu=hardware.device == "cpu",
                bf16=hardware.dtype == "bfloat16",
                report_to="none",
                **RECIPES[hyperparameters.recipe],
            ),
        )
        self.use_vllm = corrects  # from here on it only switches the importance correction on
        self.current_gradient_accumulation_steps = 1
        self._policy, self._loaded = policy, model
        self._found: Any = None
        self.packs = bool(fused(model))

    def follow(self, recipe: Recipe) -> None:
        """Change to another recipe's loss."""
        config: dict[str, Any] = {"epsilon": 0.2, "importance_sampling_level": "token"} | RECIPES[recipe]
        self.loss_type, self.importance_sampling_level = config["loss_type"], config["importance_sampling_level"]
        self.epsilon_low, self.epsilon_high = config["epsilon"], config.get("epsilon_high", config["epsilon"])

    def batch(self, rollouts: Sequence[Rollout], advantages: Sequence[float], stale: bool) -> dict[str, Any]:
        """TRL's inputs. All from the first sampled token on counts as completion, masked where not sampled."""
        cut = [(each, each.sampled.index(True)) for each in rollouts]

        def padded(
            rows: Sequence[Sequence[object]], dtype: torch.dtype = torch.long, side: str = "right"
        ) -> torch.Tensor:
            tensors = [torch.tensor(row, dtype=dtype) for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_side=side).to(self._policy.device)

        inputs: dict[str, Any] = {
            "rollouts": rollouts,
            "prompt_ids": padded([each.token_ids[:start] for each, start in cut], side="left"),
            "prompt_mask": padded([[1] * start for _, start in cut], side="left"),
            "completion_ids": padded([each.token_ids[start:] for each, start in cut]),
            "completion_mask": padded([[1] * (len(each.token_ids) - start) for each, start in cut]),
            "tool_mask": padded([each.sampled[start:] for each, start in cut]),
            "advantages": padded([advantages], torch.float32)[0],
            "sampling_per_token_logps": padded([each.logprobs[start:] for each, start in cut], torch.float32),
        }
        if stale:
            inputs["old_per_token_logps"] = inputs["sampling_per_token_logps"]
        if self.beta:
            # GRPOTrainer keeps a copy of the adapter as it was given, under this name.
            with torch.no_grad(), use_adapter(self._policy, "ref"):
                inputs["ref_per_token_logps"] = self.logprobs(inputs)
        return inputs

    def logprobs(self, inputs: dict[str, Any]) -> torch.Tensor:
        """The sampled tokens' log-probabilities under the current weights."""
        if self.packs:
            sampled_RT, (logprobs, _) = (
                inputs["tool_mask"].bool(),
                likelihood(self._loaded, inputs["rollouts"], self.temperature),
            )
            self._found = (logprobs.new_zeros(sampled_RT.shape).masked_scatter(sampled_RT, logprobs), None, None)
        else:
            ids_RT = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
            mask_RT = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
            self._found = super()._get_per_token_logps_and_entropies(
                self._policy, ids_RT, mask_RT, inputs["completion_ids"].shape[1], compute_aux_loss=self.aux_loss_enabled
            )
        logprobs_RT: torch.Tensor = self._found[0]
        return logprobs_RT

    def share(self, inputs: dict[str, Any], rollouts: int, tokens: int) -> tuple[torch.Tensor, dict[str, float]]:
        """This batch's part of the loss of a step with so many rollouts and tokens, and what TRL measured on it."""
        inputs.setdefault("old_per_token_logps", self.logprobs(inputs).detach())  # for the step's later updates too
        loss: torch.Tensor = self.compute_loss(self._policy, inputs | {"num_items_in_batch": torch.tensor(tokens)})
        measured = self._metrics["train"].copy()
        self._metrics["train"].clear()  # only TRL's own loop would ever empty it
        by_token = self.loss_type in ("dapo", "cispo")
        measures = {ours: measured[theirs][-1] for theirs, ours in _MEASURES.items() if theirs in measured}
        return loss if by_token else loss * len(inputs["rollouts"]) / rollouts, measures

    def _get_per_token_logps_and_entropies(self, *_: Any, **__: Any) -> Any:
        """`share` has just worked them out. Entropy is measured when sampling, where it covers skipped groups too."""
        logprobs_RT, auxiliary_loss = self._found[0], self._found[2]
        return logprobs_RT, torch.zeros_like(logprobs_RT), auxiliary_loss
