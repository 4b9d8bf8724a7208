"""Formulas for the peak bytes that each part of training, serving and merging holds.

The formulas follow the tensors that `tunery.learner`, `tunery.runner` and `tunery.engine` create. `tests/memory`
compares them with measured peaks, so a change to a forward pass shows there. The formulas for vLLM come from reading
its source, and have not been measured.
"""

from dataclasses import dataclass

from tunery.memory.dimensions import Dimensions
from tunery.schemas.models import MAX_SAMPLED_ROWS, HardwareProfile, Quantisation

GIB = 2**30
FLOAT32 = 4
# What a process holds besides tensors: on a GPU CUDA's context and kernels, and on a CPU its libraries.
PROCESS_BYTES = {"cpu": GIB * 6 // 10, "cuda": GIB * 3 // 4}
# What each further thread that computes holds: on a GPU, a workspace of cuBLAS's.
THREAD_BYTES = {"cpu": 0, "cuda": 2**25}
# What a rank holds for talking to the others: on a GPU, NCCL's buffers.
COLLECTIVE_BYTES = {"cpu": 0, "cuda": GIB}
# The share of memory that a plan may fill. The remainder covers fragmentation, and error in these formulas.
USABLE_SHARE = 0.95

# Limits that bound the memory of training, the embedded engine and merging. That code imports them from here, so it
# cannot disagree with the formulas.
LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**27}
MAX_ANSWER_TOKENS_IN_A_LONG_PASS = 2048
ENGINE_PROMPT_TOKENS_A_STEP = {"cpu": 224, "cuda": 512}
ENGINE_MAX_RUNNING = 64
MERGE_PROMPTS = 8
MERGE_PROMPTS_AT_ONCE = 4
MERGE_PROMPT_TOKENS = 1024
MERGE_ANSWER_TOKENS = 16
QUANTISED_GROUP = 64  # the weights that share a scale, in a job with fewer `base_bits`

# For each logit of a sampled row: its float32 log-probability, and two float64 copies for the draw.
_TOKEN_SAMPLER_BYTES = 20
# The float32 tensors, each as wide as the queries, that transformers' gated delta rule holds for each token.
_DELTA_RULE_FORWARD = 20
_DELTA_RULE_BACKWARD = 24
# FSDP2 holds the layer that runs, the buffer that it was gathered into, and the next layer's.
_GATHERED_LAYERS = 3
_VLLM_GRAPH_BYTES = GIB * 3 // 4
_VLLM_MXFP4_PADDING = 1.1  # its kernels pad gpt-oss's experts from 2,880 by 2,880 to as much as 3,072 by 2,944
_VLLM_STATE_PADDING = 1.25  # a recurrent state fills a block of cache, whose tokens may be rounded up to 128
_VLLM_SAMPLER_BYTES = 24  # for each logit, with penalties and the sort for top_p


def usable(memory: int, device: str) -> int:
    """Return how much of a card's or a machine's memory one process can fill with tensors."""
    return int(memory * USABLE_SHARE) - PROCESS_BYTES[device]


@dataclass(frozen=True)
class Footprints:
    """The memory that one model needs, on one kind of device and in one precision. Every size is in bytes."""

    model: Dimensions
    hardware: HardwareProfile
    shards: int = 1  # how many of the learner's ranks share a copy of the weights

    @property
    def element_bytes(self) -> int:
        """The size of one tensor element."""
        return FLOAT32 if self.hardware.dtype == "float32" else 2

    @property
    def weights(self) -> int:
        """The size of the weights as transformers holds them, where a quantised checkpoint is dequantised."""
        model = self.model
        if not self.hardware.quantises:
            return model.weights * self.element_bytes
        group_bytes = QUANTISED_GROUP * self.hardware.base_bits // 8 + self.element_bytes
        unquantised = (model.weights - model.body_weights) * self.element_bytes
        return unquantised + model.body_weights // QUANTISED_GROUP * group_bytes

    @property
    def learner_weights(self) -> int:
        """The most of the weights that one of the learner's ranks holds.

        During a pass, a sharded rank also holds the embedding and the output head whole, and a few layers. While it
        gathers the first two, it holds them twice.
        """
        if self.shards == 1:
            return self.weights
        model = self.model
        outside_layers = model.weights - model.body_weights
        gathered = outside_layers + max(outside_layers, _GATHERED_LAYERS * model.body_weights // model.layers)
        return self.weights // self.shards + gathered * self.element_bytes

    @property
    def expanded_weights(self) -> int:
        """The most that a job with fewer `base_bits` holds for the one module that is running, or 0 for other jobs.

        That module is a layer's experts or its largest linear layer. At 4 bits, each byte is first widened to an index.
        """
        model = self.model
        if not self.hardware.quantises:
            return 0
        joined = 2 if model.model_type == "phi3" else 1  # Phi's gate and up projections are one layer
        linear = model.hidden * max(joined * model.inner, model.query_width)
        experts = model.expert_weights // model.layers
        index_bytes = 2 if self.hardware.base_bits == 4 else 0  # for each weight
        # The experts' down projections, a third of their weights, are expanded last.
        return max(
            linear * (self.element_bytes + index_bytes), experts * self.element_bytes + experts // 3 * index_bytes
        )

    def vllm_weights(self, quantisation: Quantisation | None) -> int:
        """Return the size of the weights as vLLM holds them, where a quantised checkpoint stays quantised."""
        if not quantisation:
            return self.model.weights * self.element_bytes
        return int(quantisation.weight_bytes * (_VLLM_MXFP4_PADDING if quantisation.method == "mxfp4" else 1))

    @property
    def packs_weights(self) -> bool:
        """Whether decoding reads a copy of the weights that is laid out for oneDNN."""
        return self.hardware.device == "cpu" and self.hardware.dtype == "float32"

    @property
    def sampler_weights(self) -> int:
        """The packed copy of the weights that a job holds to sample without vLLM, or 0 if it needs no copy.

        A CPU that is fast at bfloat16 needs only half of this. The control plane cannot know the CPU, so no plan does.
        """
        copied = self.packs_weights and self.model.fast_path
        return (self.model.body_weights + self.model.head_weights) * self.element_bytes if copied else 0

    @property
    def cache_bytes_per_token(self) -> int:
        """The size of one token's keys and values in the KV cache."""
        return self.model.totals.cached * self.element_bytes

    @property
    def vllm_state_tokens(self) -> int:
        """The tokens of vLLM's KV cache that one sequence's recurrent state takes, or 0 if the model has none."""
        return int(self.model.totals.state * FLOAT32 * _VLLM_STATE_PADDING) // self.cache_bytes_per_token

    def vllm_sequences(self, cache_tokens: int, wanted: int) -> int:
        """Return how many of `wanted` sequences vLLM may run. It will not start with too little room for states."""
        return min(wanted, cache_tokens // self.vllm_state_tokens) if self.vllm_state_tokens else wanted

    def adapter(self, rank: int) -> int:
        """Return the size of an adapter that is loaded for inference."""
        return self.model.adapter_weights(rank) * self.element_bytes

    def adapter_in_training(self, rank: int, with_reference: bool = False, samples_meanwhile: bool = False) -> int:
        """Return the size of an adapter that is being trained.

        That is its weights, gradients and two Adam moments in float32, and the copy that a pass computes with.
        `with_reference` adds the frozen copy that a KL penalty compares against, and `samples_meanwhile` the one that
        answers are sampled from during a pass.
        """
        model = self.model
        copied = model.adapter_weights(rank)
        if model.fast_path:
            down = 6 * model.hidden + model.query_width + model.inner
            up = 3 * (model.query_width + 2 * model.key_width) + 4 * model.inner + 2 * model.hidden  # block-diagonal
            copied = model.layers * rank * (down + up)
        copies = 1 + with_reference + samples_meanwhile
        return model.adapter_weights(rank) * 4 * FLOAT32 + copies * copied * self.element_bytes

    def adapter_on_shared_replica(self, rank: int, with_reference: bool) -> int:
        """Return the most that an adapter holds on a shared replica, where any job may send any operation.

        An operation that adds to a gradient keeps the earlier one apart until it has succeeded.
        """
        in_float32 = (1 + with_reference) * self.model.adapter_weights(rank) * FLOAT32
        return self.adapter_in_training(rank, samples_meanwhile=True) + in_float32

    def learning(self, tokens: int, branched: int, scored: int, rank: int, recomputes: bool) -> int:
        """Return the peak of a forward and backward pass over `tokens` tokens.

        A pass may pack several sequences. `branched` counts the tokens outside the longest, which need an attention
        mask. `scored` counts the tokens that go through the output head. `recomputes` means activation checkpointing,
        where each layer keeps only its input for the backward pass.
        """
        model = self.model
        if model.fast_path:
            layer = self._fast_layer(tokens, branched, rank)
            # The last layer's MLP runs only on the scored tokens.
            saved = model.layers * layer - (tokens - scored) * (3 * model.inner + 2 * model.hidden) * self.element_bytes
            backward = tokens * (2 * model.inner + model.hidden) * self.element_bytes
        else:
            layer = self._general_layer(tokens, branched, rank, model.totals.widest_outputs)
            saved = model.layers * self._general_layer(
                tokens, branched, rank, model.totals.linear_outputs // model.layers
            )
            backward = tokens * (model.totals.widest_outputs * self.element_bytes + self._experts_saved) // 2
            if model.totals.state:
                # Linear attention is always recomputed, with three states for each branch. A branch is taken to have
                # 16 tokens.
                states = 3 * (branched // 16) * self._layer_state
                backward = max(backward, tokens * _DELTA_RULE_BACKWARD * model.query_width * FLOAT32 + states)
        if recomputes:
            saved = tokens * (model.layers * model.hidden + self._per_layer_inputs) * self.element_bytes
            backward += layer
        masks = self._mask(tokens, branched) * (1 if model.fast_path else 2)  # sliding windows need their own
        return saved + masks + max(backward, self._output_head(scored))

    def sampling(self, cache_tokens: int, rows: int, prefill_tokens: int, branched: int) -> int:
        """Return the peak of sampling `rows` answers in a job's own process, with a full KV cache.

        Prompts are prefilled `prefill_tokens` at a time, of which `branched` need an attention mask.
        """
        model = self.model
        # A growing cache is copied one layer at a time.
        cache_growth = cache_tokens * self.cache_bytes_per_token // model.layers
        rows = min(rows, MAX_SAMPLED_ROWS)
        token_choice = rows * model.vocabulary * (FLOAT32 + _TOKEN_SAMPLER_BYTES)
        if not model.architecture.is_listed:  # it may be unable to share prefixes, and then prefills the whole batch
            prefill_tokens = max(prefill_tokens, cache_tokens)
        prefill = self.forward(prefill_tokens)
        if model.totals.state:
            prefill = max(prefill, prefill_tokens * _DELTA_RULE_FORWARD * model.query_width * FLOAT32)
        state_update = rows * 4 * self._layer_state
        prefill += self._mask(min(prefill_tokens, cache_tokens), branched)
        return self.held_cache(cache_tokens, rows) + max(cache_growth, token_choice, prefill, state_update)

    def held_cache(self, cache_tokens: int, rows: int) -> int:
        """Return the size of a sampler's full KV cache, with the recurrent states of its rows."""
        states = min(rows, MAX_SAMPLED_ROWS) * self.model.totals.state * FLOAT32
        return cache_tokens * self.cache_bytes_per_token + states

    def forward(self, tokens: int) -> int:
        """Return the peak of one layer's forward pass over `tokens` tokens, with no gradient."""
        model = self.model
        attention = 3 * model.query_width + 3 * model.key_width
        layer = (3 * model.inner + 4 * model.hidden + attention) * self.element_bytes + self._experts_saved
        # Inputs for each layer are normalised all at once, before the first layer runs.
        return tokens * max(layer, 4 * self._per_layer_inputs * FLOAT32)

    def embedded_engine(
        self, cache_tokens: int, adapters: int, rank: int, longest_prompt: int, sequences: int = ENGINE_MAX_RUNNING
    ) -> int:
        """Return the embedded engine's peak, weights included, when `sequences` sequences fill its KV cache.

        Each sequence's cache has room to grow by a quarter, or by 64 tokens. The prefix cache takes another quarter.
        """
        model = self.model
        packed_head = model.head_weights * self.element_bytes if self.packs_weights else 0
        held_tokens = cache_tokens + max(cache_tokens // 4, sequences * 64) + cache_tokens // 4
        prompt_tokens = ENGINE_PROMPT_TOKENS_A_STEP[self.hardware.device]
        step_tokens = min(prompt_tokens, sequences * longest_prompt) + sequences
        # `forward` adds attention to the MLP. Here only the larger counts: transformers frees one before the other.
        activations_per_token = 5 * model.hidden + max(3 * model.inner, 4 * (model.query_width + model.key_width))
        prefill = step_tokens * activations_per_token * self.element_bytes
        mask = self._mask(longest_prompt, min(prompt_tokens, longest_prompt))
        step = max(prefill, mask + prefill // 3, sequences * model.vocabulary * self.element_bytes)
        # Recurrent states count against the cache, but a prompt that fills it alone still has three. A step also holds
        # about six copies of one layer's states.
        states = (3 + 6 * sequences // model.layers) * model.totals.state * FLOAT32
        running = adapters * self.adapter(rank) + held_tokens * self.cache_bytes_per_token + step + states
        # While the engine starts, it holds an untied output head twice: as it was loaded, and packed.
        return self.weights + (packed_head + running if model.tied else max(packed_head, running))

    def vllm(self, sequences: int, batched_tokens: int, gpus: int = 1, quantisation: Quantisation | None = None) -> int:
        """Return what vLLM holds on each GPU besides its KV cache and its adapter slots."""
        sampler = sequences * self.model.vocabulary * _VLLM_SAMPLER_BYTES
        return self.vllm_weights(quantisation) // gpus + _VLLM_GRAPH_BYTES + self.forward(batched_tokens) + sampler

    def vllm_slot(self, rank: int) -> int:
        """Return the size of one of vLLM's adapter slots, which also covers the embedding and the output head."""
        return self.adapter(rank) + 2 * (self.model.vocabulary + self.model.hidden) * rank * self.element_bytes

    def merging(self, rank: int, length: int = MERGE_PROMPT_TOKENS) -> int:
        """Return the peak of merging an adapter into the base model, which is held in its serving precision.

        To check the result, a merge answers prompts of up to `length` tokens. It then scores the answers with one layer
        at a time in float32.
        """
        model = self.model
        in_float32 = Footprints(model, self.hardware.model_copy(update={"dtype": "float32"}))
        prompt_tokens = MERGE_PROMPTS * length
        attention = (3 * model.hidden + 4 * model.query_width + length) * self.element_bytes  # with a row of the mask
        mlp = (4 * model.hidden + 4 * model.inner) * self.element_bytes
        answering = prompt_tokens * (self.cache_bytes_per_token + length + max(attention, mlp))
        tokens = MERGE_PROMPTS_AT_ONCE * length
        # In float32, transformers' attention has no fused kernel on CUDA, and holds every score.
        scores = 3 * model.heads * tokens * length * FLOAT32 if self.hardware.device == "cuda" else 0
        widest_module = max(model.inner * model.hidden, model.expert_weights // model.layers)  # experts are one module
        layer = in_float32.forward(tokens) + scores + widest_module * FLOAT32
        head = model.head_weights * FLOAT32 if self.element_bytes < FLOAT32 else 0
        logits = MERGE_PROMPTS * MERGE_ANSWER_TOKENS * model.vocabulary * FLOAT32
        return self.weights + in_float32.adapter(rank) + max(answering, layer, head + logits, 2 * logits)

    @property
    def _experts_saved(self) -> int:
        """What one token's experts keep in one layer for the backward pass, or 0 in a dense model."""
        model = self.model
        expert = (6 * model.inner + model.hidden) * self.element_bytes + model.hidden * FLOAT32
        return model.active_experts * expert if model.experts > 1 else 0

    @property
    def _per_layer_inputs(self) -> int:
        """The elements of one token's embeddings that belong to single layers, as in Gemma 4."""
        return self.model.totals.embedding // self.model.vocabulary

    @property
    def _layer_state(self) -> int:
        """The size of one sequence's state in one layer of linear attention. Three layers in four have one."""
        return self.model.totals.state * FLOAT32 * 4 // (3 * self.model.layers)

    def _fast_layer(self, tokens: int, branched: int, rank: int) -> int:
        """Return the size of the activations that one layer saves for the backward pass, on the fast path."""
        model = self.model
        queries = model.query_width
        keys = model.key_width
        elements = 4 * model.hidden + 3 * model.inner + 3 * queries + 2 * keys + 7 * rank
        if model.architecture.family.normalises_heads:  # those norms save their inputs
            elements += queries + 2 * keys
        return (tokens * elements + branched * queries) * self.element_bytes

    def _general_layer(self, tokens: int, branched: int, rank: int, outputs: int) -> int:
        """Like `_fast_layer`, for one of transformers' layers whose linear layers have this many outputs.

        Each output is kept about twice, as it is and after an activation or attention. Norms keep theirs in float32.
        """
        model = self.model
        family = model.architecture.family
        normalised = family.norms * model.hidden + family.normalises_heads * (model.query_width + model.key_width)
        token = (2 * outputs + 7 * rank) * self.element_bytes + normalised * FLOAT32 + self._experts_saved
        return tokens * token + branched * model.query_width * self.element_bytes

    def _mask(self, tokens: int, branched: int) -> int:
        return branched * tokens * (self.model.heads // self.model.key_heads) * self.element_bytes

    def _output_head(self, scored: int) -> int:
        """Return the peak of computing logprobs for `scored` tokens."""
        model = self.model
        at_once = min(scored, max(1, LOGITS_AT_ONCE[self.hardware.device] // model.vocabulary))
        logits = at_once * model.vocabulary * (FLOAT32 + (self.element_bytes if self.element_bytes < FLOAT32 else 0))
        return logits + scored * model.hidden * (2 * self.element_bytes + FLOAT32)
