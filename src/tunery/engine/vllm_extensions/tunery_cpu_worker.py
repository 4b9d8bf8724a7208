"""The worker class of a vLLM that runs on a CPU. vLLM's own Python imports this file, so it cannot import Tunery."""

from typing import Any

from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.v1.worker.cpu_worker import CPUWorker

# Whenever adapters are enabled, vLLM runs experts with kernels that can adapt them, and those need a GPU. Tunery adapts
# no expert, so this has vLLM choose the experts' kernels as if there were no adapters.
FusedMoEConfig.is_lora_enabled = property(lambda config: False, lambda config, value: None)


class Worker(CPUWorker):  # type: ignore[misc]
    """Keeps vLLM alive when a request has a seed and its prompt takes more than one step.

    vLLM samples a token after each chunk of such a prompt, discards it, and rewinds the request's random generator.
    Only CUDA's generators can be rewound, and the error ends the engine. Here those generators sit the step out.
    """

    def sample_tokens(self, *arguments: Any, **options: Any) -> Any:
        if self.use_v2_model_runner:  # this runner keeps no generators
            return super().sample_tokens(*arguments, **options)
        generators = self.model_runner.input_batch.generators  # by row
        is_prefilling = self.model_runner.discard_request_mask.np
        set_aside = {row: generators.pop(row) for row in list(generators) if is_prefilling[row]}
        try:
            return super().sample_tokens(*arguments, **options)
        finally:
            generators.update(set_aside)
