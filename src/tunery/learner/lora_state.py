"""A LoRA adapter in training: its weights, its optimiser, and saving both."""

import copy
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.utils.save_and_load import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file

from tunery.engine.faults import adapter_mismatch
from tunery.engine.model import LoadedModel
from tunery.families.spellings import respelled
from tunery.learner.paths import network_for
from tunery.schemas.attempts import OPTIMIZER_STATE
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import ADAPTER_WEIGHTS, tensor_names

MAX_GRADIENT_NORM = 1.0


class LoraState:
    """Adds a trainable adapter to `model`, in place, so that sampling from `model` always uses the latest weights.

    `warm_start` is the folder of an adapter to start from.
    """

    def __init__(
        self, model: LoadedModel, hyperparameters: Hyperparameters, seed: int, warm_start: Path | None = None
    ) -> None:
        self.version = 0  # how many steps it has taken
        self.mid_update = False  # whether the weights are between two versions, and so must not be saved
        self._model = model
        self._layers = model.linear_layers  # PEFT is about to replace these
        torch.manual_seed(seed)
        start = self._read_adapter(warm_start) if warm_start else {}
        # An imported adapter may change layers that a new one would leave alone, and those go on being trained.
        self._targets = [
            name for name in self._layers if model.architecture.takes_lora(name) or tensor_names(name)[0] in start
        ]
        config = LoraConfig(
            r=hyperparameters.lora_rank,
            lora_alpha=hyperparameters.lora_alpha,
            target_modules=self._targets,
            task_type="CAUSAL_LM",
        )
        self.policy: Any = get_peft_model(model.network, config)
        if start:  # layers that the warm start lacks begin as in a new adapter, which changes no output
            set_peft_model_state_dict(self.policy, start)
        self._weights = [weight for weight in self.policy.parameters() if weight.requires_grad]
        self._shares_prefixes = network_for(model).shares_prefixes
        self.policy.eval()  # for good: with dropout, the logprobs would not be those that the sampler drew from
        self._optimizer = torch.optim.AdamW(
            self._weights,
            lr=hyperparameters.learning_rate * hyperparameters.learning_rate_multiplier,
            weight_decay=0.0,
            fused=True,
        )

    @property
    def has_learned(self) -> bool:
        """Whether the optimiser has ever changed the weights. A step with no signal leaves them as they are."""
        return bool(self._optimizer.state)

    def save_adapter(self, folder: Path) -> None:
        """Write a PEFT adapter folder."""
        config = copy.copy(self.policy.peft_config["default"])
        config.base_model_name_or_path = self._model.entry.id
        config.revision = self._model.entry.revision
        config.inference_mode = True
        # PEFT shortens the names to endings, which would also match the layers of a vision tower that was not loaded.
        config.target_modules = sorted(self._targets)
        config.save_pretrained(str(folder))
        tensors = get_peft_model_state_dict(self.policy, save_embedding_layers=False)
        save_file(tensors, folder / ADAPTER_WEIGHTS, {"format": "pt"})

    def save(self, folder: Path) -> None:
        """Write the adapter, with the optimiser's state beside it."""
        self.save_adapter(folder)
        state = self._optimizer.state_dict()["state"]
        flat = {f"{index}.{name}": value for index, values in state.items() for name, value in values.items()}
        save_file(flat, folder / OPTIMIZER_STATE)

    def restore(self, folder: Path, version: int) -> None:
        """Continue from what `save` wrote."""
        set_peft_model_state_dict(self.policy, self._read_adapter(folder))
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, value in load_file(folder / OPTIMIZER_STATE).items():
            index, name = key.split(".")
            state.setdefault(int(index), {})[name] = value.clone()  # a copy, since the file is about to be removed
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": state})
        self.version = version

    def _read_adapter(self, folder: Path) -> dict[str, torch.Tensor]:
        """Return an adapter's tensors by this model's names. PEFT would silently skip any that match no layer."""
        tensors = respelled(load_file(folder / ADAPTER_WEIGHTS), self._layers)
        if unmatched := tensors.keys() - {name for layer in self._layers for name in tensor_names(layer)}:
            raise adapter_mismatch(list(unmatched))
        return tensors

    def _apply_gradients(self) -> float:
        """Clip the gradients and step the optimiser. Return the gradients' norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self._weights, MAX_GRADIENT_NORM)
        if not norm.isfinite():
            raise FloatingPointError("the gradient is not finite")
        self._optimizer.step()
        return norm.item()
