"""What is run: a random model with a random adapter, and one step's prompts."""

import random
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.families import shapes
from tunery.engine.model import load_model
from tunery.learner.lora_state import LoraState
from tunery.memory.budget import Capacity
from tunery.memory.demand import TrainingDemand
from tunery.memory.dimensions import Dimensions
from tunery.memory.footprints import Footprints
from tunery.memory.training import plan_training
from tunery.runner.random_model import write_random_model
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import ADAPTER_WEIGHTS, FULL_BITS, CatalogEntry, Prices
from tunery.schemas.pool_operations import Create

RANK = 16


@dataclass
class Case:
    folder: Path
    model: Dimensions
    device: str
    precision: str
    capacity: Capacity
    prompt_count: int
    prompt_tokens: int
    answer_tokens: int
    group_size: int = 8
    timed: bool = True  # whether the work is done once more, for its time
    is_written: bool = False  # whether the model is in `folder` already
    base_bits: int = FULL_BITS

    @classmethod
    def of_family(cls, folder, name, width, *others, **options):
        """Write a small model with the proportions of one of `shapes.SHAPES`, and return its case."""
        shapes.write(folder / "base", name, width)
        weights = folder / "base" / "model.safetensors"
        save_file({name: each.half() for name, each in load_file(weights).items()}, weights)  # see `write`
        return cls(folder, Dimensions.read(folder / "base"), *others, **options, is_written=True)

    @cached_property
    def entry(self):
        return CatalogEntry(
            id="random",
            source=str(self.folder / "base"),
            # Beyond 4,096, Phi-4-mini would get other position factors than the plain side gives short sequences.
            context_length=self.model.short_rope_context or 32_768,
            hardware_profile="gpu" if self.device == "cuda" else "cpu",
            precision=self.precision,
            prices=Prices(input_tokens=0, output_tokens=0, training_seconds=0),
        )

    @property
    def adapter(self):
        return self.folder / "adapter"

    @cached_property
    def settings(self):
        """The learning rate is too small to move the weights, so every step and both sides have the same adapter."""
        sizes = {"batch_size": self.prompt_count, "group_size": self.group_size, "lora_rank": RANK}
        return Hyperparameters(
            learning_rate=1e-12, max_completion_tokens=self.answer_tokens, base_bits=self.base_bits, **sizes
        )

    @cached_property
    def plan(self):
        demand = TrainingDemand(self.entry, self.model, self.settings, "reinforcement", self.prompt_tokens)
        return plan_training(demand, self.capacity)

    @cached_property
    def footprints(self):
        hardware = self.entry.hardware.with_base_bits(self.base_bits)
        return Footprints(replace(self.model, fast_path=False) if hardware.quantises else self.model, hardware)

    @cached_property
    def prompts(self):
        draw = random.Random(0)
        return [draw.choices(range(self.model.vocabulary), k=self.prompt_tokens) for _ in range(self.prompt_count)]

    @property
    def rows(self):
        return [prompt for prompt in self.prompts for _ in range(self.group_size)]

    def write(self):
        """Write the model and the adapter."""
        hardware = self.entry.hardware
        if self.device == "cpu":  # weights that need no converting stay in their file, where no allocator sees them
            hardware = hardware.model_copy(update={"dtype": "float16"})
        if not self.is_written:
            write_random_model(self.folder / "base", self.model, hardware)
        LoraState(load_model(self.entry), Create.for_job(self.settings, seed=0)).save(self.adapter, False)
        tensors = load_file(self.adapter / ADAPTER_WEIGHTS)
        strong = {
            name: torch.randn_like(each) / 20 if "lora_B" in name else each.clone() for name, each in tensors.items()
        }
        save_file(strong, self.adapter / ADAPTER_WEIGHTS)
        return self
