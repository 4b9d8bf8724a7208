"""TRL's GRPO loss, on a forward pass that reads a shared prompt once.

Tensor names end in their axes: R rollouts, T tokens, L tokens of the packed sequence, N completion tokens.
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
from tunery.runner.types import Rollout
from tunery.schemas.hyperparameters import Hyperparameters

# Packing replaces the model's own attention mask, which is right only where every layer attends to the
# whole past. Any other architecture takes TRL's forward pass.
PACKABLE = ("llama", "qwen3")


def shared_prefix_length(rollouts: Sequence[Rollout]) -> int:
    """How many leading tokens the rollouts have in common, none of them sampled."""
    limit = min(rollout.sampled.index(True) for rollout in rollouts)
    first = rollouts[0].token_ids
    differs = (at for at in range(limit) if any(rollout.token_ids[at] != first[at] for rollout in rollouts))
    return next(differs, limit)


class Loss(GRPOTrainer):
    """GRPOTrainer for its loss alone: its loop, sampling and optimiser are never used."""

    def __init__(self, policy: Any, model: LoadedModel, hyperparameters: Hyperparameters) -> None:
        hardware = model.entry.hardware
        super().__init__(
            model=policy,
            processing_class=model.tokenizer.inner,
            reward_funcs=lambda **_: [],
            train_dataset=Dataset.from_dict({"prompt": [""]}),
            args=GRPOConfig(
                output_dir=".",
                loss_type=hyperparameters.recipe,
                beta=hyperparameters.kl_coef,
                temperature=hyperparameters.temperature,
                max_completion_length=hyperparameters.max_completion_tokens,
                use_cpu=hardware.device == "cpu",
                bf16=hardware.dtype == "bfloat16",
                report_to="none",
            ),
        )
        self.current_gradient_accumulation_steps = 1
        self._policy = policy
        self.packs = policy.config.model_type in PACKABLE and not getattr(policy.config, "sliding_window", None)

    def batch(self, rollouts: Sequence[Rollout], advantages: Sequence[float], stale: bool) -> dict[str, Any]:
        """TRL's inputs. Whatever follows the shared prefix counts as completion, masked where not sampled."""
        start = shared_prefix_length(rollouts)

        def padded(rows: Sequence[Sequence[object]], dtype: torch.dtype = torch.long) -> torch.Tensor:
            tensors = [torch.tensor(row, dtype=dtype, device=self._policy.device) for row in rows]
            return pad_sequence(tensors, batch_first=True)

        prompt_RT = padded([rollout.token_ids[:start] for rollout in rollouts])
        inputs = {
            "prompt_ids": prompt_RT,
            "prompt_mask": torch.ones_like(prompt_RT),
            "completion_ids": padded([rollout.token_ids[start:] for rollout in rollouts]),
            "completion_mask": padded([[1] * (len(rollout.token_ids) - start) for rollout in rollouts]),
            "tool_mask": padded([rollout.sampled[start:] for rollout in rollouts]),
            "advantages": padded([advantages], torch.float32)[0],
        }
        if stale:
            inputs["old_per_token_logps"] = padded([r.logprobs[start:] for r in rollouts], torch.float32)
        if self.beta:
            # GRPOTrainer keeps a copy of the adapter as it was given, under this name.
            with torch.no_grad(), use_adapter(self._policy, "ref"):
                inputs["ref_per_token_logps"] = self.logprobs(inputs)
        return inputs

    def logprobs(self, inputs: dict[str, Any]) -> torch.Tensor:
        """The completion tokens' log-probabilities under the current weights."""
        ids_RT = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
        mask_RT = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
        width = inputs["completion_ids"].shape[1]
        logprobs_RT: torch.Tensor = self._get_per_token_logps_and_entropies(self._policy, ids_RT, mask_RT, width)[0]
        return logprobs_RT

    def mean(self, inputs: dict[str, Any]) -> torch.Tensor:
        """The loss, averaged over the batch's rollouts."""
        loss: torch.Tensor = self.compute_loss(self._policy, inputs)
        self._metrics["train"].clear()  # only TRL's own loop would ever empty it
        return loss

    def _get_per_token_logps_and_entropies(
        self, model: Any, ids_RT: torch.Tensor, mask_RT: torch.Tensor, width: int, **options: Any
    ) -> Any:
        if not self.packs:
            return super()._get_per_token_logps_and_entropies(model, ids_RT, mask_RT, width, **options)
        start = ids_RT.shape[1] - width
        real_RT = mask_RT[:, start:].bool()
        row_N, column_N = real_RT.nonzero(as_tuple=True)
        targets_N = ids_RT[:, start:][real_RT]

        # One sequence: the prompt, then each completion, which sees the prompt and itself.
        ids_L = torch.cat([ids_RT[0, :start], targets_N])
        index_L = torch.arange(len(ids_L), device=ids_L.device)
        owner_L = torch.cat([row_N.new_full((start,), -1), row_N])
        visible_LL = (index_L <= index_L[:, None]) & ((owner_L == owner_L[:, None]) | (owner_L == -1))
        logits_NV = model(
            input_ids=ids_L[None],
            attention_mask=visible_LL[None, None],
            position_ids=torch.cat([index_L[:start], start + column_N])[None],
            logits_to_keep=torch.where(column_N == 0, start - 1, index_L[start:] - 1),
            use_cache=False,
        ).logits[0]

        logprobs_NV = (logits_NV.float() / self.temperature).log_softmax(-1)
        with torch.no_grad():
            entropies_N = -(logprobs_NV.exp() * logprobs_NV).sum(-1)
        zeros_RT = logprobs_NV.new_zeros(real_RT.shape)
        logprobs_N = logprobs_NV.gather(1, targets_N[:, None])[:, 0]
        return (zeros_RT.masked_scatter(real_RT, logprobs_N), zeros_RT.masked_scatter(real_RT, entropies_N), None)
