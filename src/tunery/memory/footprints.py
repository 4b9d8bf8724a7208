"""The bytes that each part of training, serving and merging holds at its peak.

These follow the tensors that `tunery.runner` and `tunery.engine` make. `tests/memory` holds them to measured peaks, so
a change to a forward pass shows there. vLLM's are from its source, and have not been measured.
"""

from dataclasses import dataclass

from tunery.memory.dimensions import Dimensions
from tunery.schemas.models import MAX_SAMPLED_ROWS, HardwareProfile

GIB = 2**30
FLOAT32 = 4
# What a process holds besides tensors: on a GPU CUDA's context and kernels, and on a CPU its libraries.
PROCESS_BYTES = {"cpu": GIB * 6 // 10, "cuda": GIB * 3 // 4}
# The rest is left for the gaps between allocations, and for error in this arithmetic.
USABLE_SHARE = 0.95

# The limits by which the code that they describe bounds its memory.
LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**27}
MAX_ANSWER_TOKENS_IN_A_LONG_PASS = 2048
ENGINE_PROMPT_TOKENS_A_STEP = 512
ENGINE_MAX_RUNNING = 64
MERGE_PROMPTS = 8
MERGE_PROMPTS_AT_ONCE = 4
MERGE_PROMPT_TOKENS = 1024
MERGE_ANSWER_TOKENS = 16

# For each logit of a sampled row: its float32 log-probability, and two float64 copies for the draw.
_CHOOSER_BYTES = 20
_VLLM_GRAPH_BYTES = GIB * 3 // 4
_VLLM_SAMPLER_BYTES = 24  # for each logit, with penalties and the sort for top_p


def usable(memory: int, device: str) -> int:
    """Return how much of a card's or a machine's memory one process can fill with tensors."""
    return int(memory * USABLE_SHARE) - PROCESS_BYTES[device]


@dataclass(frozen=True)
class Footprints:
    """One model's, on one kind of device and in one precision."""

    model: Dimensions
    hardware: HardwareProfile

    @property
    def width(self) -> int:
        """The bytes in one number."""
        return FLOAT32 if self.hardware.dtype == "float32" else 2

    @property
    def weights(self) -> int:
        return self.model.weights * self.width

    @property
    def packs_weights(self) -> bool:
        """Whether decoding reads a copy of the weights that is laid out for oneDNN."""
        return self.hardware.device == "cpu" and self.hardware.dtype == "float32"

    @property
    def sampler_weights(self) -> int:
        """The copy of the weights that a job's own sampler holds, if it holds one."""
        copied = self.packs_weights and self.model.fast_path
        return (self.model.body_weights + self.model.head_weights) * self.width if copied else 0

    @property
    def cache_token(self) -> int:
        """One token's keys and values."""
        return 2 * self.model.layers * self.model.key_width * self.width

    def adapter(self, rank: int) -> int:
        """An adapter as an engine holds it."""
        return self.model.adapter_weights(rank) * self.width

    def adapter_in_training(self, rank: int, with_reference: bool = False) -> int:
        """Its weights, gradients and two Adam moments in float32, and the copy that a pass computes with."""
        model = self.model
        down = 6 * model.hidden + model.query_width + model.inner
        up = 3 * (model.query_width + 2 * model.key_width) + 4 * model.inner + 2 * model.hidden  # block-diagonal
        copies = 5 if with_reference else 4
        return model.adapter_weights(rank) * copies * FLOAT32 + model.layers * rank * (down + up) * self.width

    def learning(self, tokens: int, branched: int, scored: int, rank: int, recomputes: bool) -> int:
        """A forward and backward pass over so many tokens.

        `branched` of them lie off the longest sequence, and need a mask. `scored` go through the output head.
        If it `recomputes`, each layer keeps only its input for the way back.
        """
        model, width = self.model, self.width
        layer = self._saved_by_a_layer(tokens, branched, rank)
        backward = tokens * (2 * model.inner + model.hidden) * width
        head = self._head(scored)
        if recomputes:
            saved = model.layers * tokens * model.hidden * width
            return saved + self._mask(tokens, branched) + max(layer + backward, head)
        skipped = (tokens - scored) * (3 * model.inner + 2 * model.hidden) * width if model.fast_path else 0
        saved = model.layers * layer - skipped  # the last layer's MLP reads only the scored tokens
        return saved + self._mask(tokens, branched) + max(backward, head)

    def sampling(self, cache_tokens: int, rows: int, prefill_tokens: int, branched: int) -> int:
        """A batch of a job's own sampler, with a full cache. It reads prompts `prefill_tokens` at a time."""
        model = self.model
        cache = cache_tokens * self.cache_token
        growing = cache // model.layers  # a layer at a time is copied
        choosing = min(rows, MAX_SAMPLED_ROWS) * model.vocabulary * (self.width + _CHOOSER_BYTES)
        if not model.fast_path:  # transformers reads the whole batch at once
            prefill_tokens, branched = cache_tokens, 0
        reading = self.forward(prefill_tokens) + self._mask(prefill_tokens, branched)
        return cache + max(growing, choosing, reading)

    def forward(self, tokens: int) -> int:
        """One layer's work on so many tokens, with no gradient."""
        model = self.model
        attention = 3 * model.query_width + 3 * model.key_width
        return tokens * (3 * model.inner + 4 * model.hidden + attention) * self.width

    def embedded_engine(
        self, cache_tokens: int, adapters: int, rank: int, longest_prompt: int, sequences: int = ENGINE_MAX_RUNNING
    ) -> int:
        """The embedded engine with so many sequences, whose tokens fill its cache.

        Each has room to grow by a quarter, or by 64 tokens. The prompts that it keeps take another quarter.
        """
        model = self.model
        packed_head = model.head_weights * self.width if self.packs_weights else 0
        held = cache_tokens + max(cache_tokens // 4, sequences * 64) + cache_tokens // 4
        step_tokens = min(ENGINE_PROMPT_TOKENS_A_STEP, sequences * longest_prompt) + sequences
        # `forward` adds attention to the MLP. Here only the larger counts: transformers frees one before the other.
        activations_per_token = 5 * model.hidden + max(3 * model.inner, 4 * (model.query_width + model.key_width))
        reading = step_tokens * activations_per_token * self.width
        mask = self._mask(longest_prompt, min(ENGINE_PROMPT_TOKENS_A_STEP, longest_prompt))
        step = max(reading, mask + reading // 3, sequences * model.vocabulary * self.width)
        running = adapters * self.adapter(rank) + held * self.cache_token + step
        # While it starts, it holds an untied head both as it was loaded and packed.
        return self.weights + (packed_head + running if model.tied else max(packed_head, running))

    def vllm(self, sequences: int, batched_tokens: int, gpus: int = 1) -> int:
        """What vLLM holds on each GPU besides its KV cache and its adapter slots."""
        sampler = sequences * self.model.vocabulary * _VLLM_SAMPLER_BYTES
        return self.weights // gpus + _VLLM_GRAPH_BYTES + self.forward(batched_tokens) + sampler

    def vllm_slot(self, rank: int) -> int:
        """A slot has room for an adapter on the embedding and the output head too."""
        return self.adapter(rank) + 2 * (self.model.vocabulary + self.model.hidden) * rank * self.width

    def merging(self, rank: int, length: int = MERGE_PROMPT_TOKENS) -> int:
        """A merge, which holds the base model as it is served.

        It answers prompts of up to `length` tokens, and then reads the answers with one layer at a time in float32.
        """
        model = self.model
        wide = Footprints(model, self.hardware.model_copy(update={"dtype": "float32"}))
        prompts = MERGE_PROMPTS * length
        attention = (3 * model.hidden + 4 * model.query_width + length) * self.width  # with a row of the mask
        mlp = (4 * model.hidden + 4 * model.inner) * self.width
        answering = prompts * (self.cache_token + length + max(attention, mlp))
        tokens = MERGE_PROMPTS_AT_ONCE * length
        # In float32, transformers' attention has no fused kernel on CUDA, and holds every score.
        scores = 3 * model.heads * tokens * length * FLOAT32 if self.hardware.device == "cuda" else 0
        layer = wide.forward(tokens) + scores + model.inner * model.hidden * FLOAT32
        head = model.head_weights * FLOAT32 if self.width < FLOAT32 else 0
        logits = MERGE_PROMPTS * MERGE_ANSWER_TOKENS * model.vocabulary * FLOAT32
        return self.weights + wide.adapter(rank) + max(answering, layer, head + logits, 2 * logits)

    def _saved_by_a_layer(self, tokens: int, branched: int, rank: int) -> int:
        model = self.model
        queries, keys = model.query_width, model.key_width
        numbers = 4 * model.hidden + 3 * model.inner + 3 * queries + 2 * keys + 7 * rank
        if model.model_type == "qwen3":  # the norms on its heads keep their input
            numbers += queries + 2 * keys
        if not model.fast_path:  # PEFT keeps each adapted layer's input in float32, and the norms work in it
            numbers += (8 * model.hidden + queries + model.inner) * FLOAT32 // self.width
        return (tokens * numbers + branched * queries) * self.width

    def _mask(self, tokens: int, branched: int) -> int:
        return branched * tokens * (self.model.heads // self.model.key_heads) * self.width

    def _head(self, scored: int) -> int:
        model = self.model
        if not model.fast_path:  # transformers keeps every logit, and so do the loss and its gradient
            return scored * model.vocabulary * (self.width + 3 * FLOAT32)
        at_once = min(scored, max(1, LOGITS_AT_ONCE[self.hardware.device] // model.vocabulary))
        logits = at_once * model.vocabulary * (FLOAT32 + self.width * (self.width < FLOAT32))
        return logits + scored * model.hidden * (2 * self.width + FLOAT32)
