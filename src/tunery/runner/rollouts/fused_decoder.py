"""The fast path's decoder. It prefills a prompt once, and holds its KV cache once for the rows that answer it.

At a training step, where many rows answer each prompt, it is the fastest decoder and has the smallest KV cache (see
`benchmarks/decoders.py`). It covers only the models that `tunery.learner.fused` does. `padded_decoder` takes any other.

Rows with the same prompt share one KV cache, in which each row has a slot. A cache holds the prompt's keys and values,
followed by those of the answers, interleaved. With three slots:

    prompt ... | a1 b1 c1 | a2 b2 c2 | ...

One call of attention then serves every row, and a mask hides each slot's tokens from the other slots.

Tensor names end in their axes: R rows, C caches, S slots, L tokens in a cache, H query heads, K key heads, D head size,
M the model's width.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from tunery.engine.linear import linear
from tunery.engine.model import LoadedModel
from tunery.engine.sampling import SamplingParams, Token, TokenSampler
from tunery.learner.fused import Adapter, FusedNetwork
from tunery.learner.passes import split_into_passes
from tunery.learner.trees import PrefixTree, aligned

# A row's attention also passes over the other slots' tokens, so the longer the answers, the fewer slots a cache has.
ANSWER_TOKENS_IN_A_CACHE = 1024

Prompt = tuple[int, ...]


@torch.inference_mode()
def decode(
    model: LoadedModel,
    network: FusedNetwork,
    prompts: Sequence[list[int]],
    sampling: SamplingParams,
    on_progress: Callable[[], None],
) -> Iterator[list[Token]]:
    """Yield each decoding step's tokens, one for each unfinished row. Finished rows leave the matrix products."""
    token_sampler = TokenSampler(len(prompts), sampling, model.end_ids)
    adapter = network.adapter()
    rows = list(map(tuple, prompts))
    slots = _slots_per_cache(rows, sampling.max_tokens, model.hardware.sampling_tokens)
    caches = _SharedCaches(network, rows, slots, sampling.max_tokens)
    distinct = sorted(set(rows))
    last_hidden: dict[Prompt, torch.Tensor] = {}
    for indices in split_into_passes(([prompt] for prompt in distinct), model.hardware.training_tokens):
        batch = [distinct[index] for index in indices]
        last_hidden.update(zip(batch, caches.prefill(adapter, batch), strict=True))
        on_progress()
    hidden_RM = torch.stack([last_hidden[prompt] for prompt in rows])
    while True:
        tokens = token_sampler.choose(linear(hidden_RM, network.for_decoding.head_VM))
        yield tokens
        unfinished = [token for token in tokens if not token.finish_reason]
        if not unfinished:
            return
        hidden_RM = caches.extend(adapter, unfinished)


def _slots_per_cache(prompts: Sequence[Prompt], max_tokens: int, cache_tokens: int) -> int:
    """Return the most slots with which all the caches, when full, fit in `cache_tokens`. Empty slots take room too."""
    row_counts = Counter(prompts).values()
    width = max(map(len, prompts))
    for slots in range(min(ANSWER_TOKENS_IN_A_CACHE // max_tokens, max(row_counts)), 1, -1):
        caches = sum(-(-count // slots) for count in row_counts)
        if caches * (width + slots * max_tokens) <= cache_tokens:
            return slots
    return 1


class _SharedCaches:
    """The KV caches of one batch. A prompt that has more rows than a cache has slots gets several caches."""

    def __init__(self, network: FusedNetwork, prompts: list[Prompt], slots: int, max_tokens: int) -> None:
        self._network = network
        self._slots = slots
        rows_placed = Counter[Prompt]()
        caches: dict[tuple[Prompt, int], int] = {}  # the index of each copy of each prompt
        row_layout = []
        for prompt in prompts:
            copy, slot = divmod(rows_placed[prompt], slots)
            row_layout.append((caches.setdefault((prompt, copy), len(caches)), slot, len(prompt)))
            rows_placed[prompt] += 1
        self._prompts = [prompt for prompt, _ in caches]
        self._row_layout = network.tensor(row_layout)  # for each row: its cache, its slot and its prompt's length
        self._prompt_width = width = max(map(len, prompts))  # shorter prompts are padded to this
        self._steps = 0
        self._full_length = width + (max_tokens - 1) * slots  # an answer's last token is never fed back in

        # Each layer has a tensor of its own, so that growing the caches copies only one layer at a time.
        like = network.head_VM  # for its type and device
        shape = (2, len(caches), network.key_heads, width, network.head_size)
        self._keys_values = [like.new_zeros(shape) for _ in range(network.layers)]
        lengths_C1 = network.tensor([[len(prompt)] for prompt in self._prompts])
        padding_CL = torch.arange(aligned(width), device=like.device) >= lengths_C1
        # As in `PrefixTree`, the heads that share a key are passed as more queries.
        repeats = network.heads // network.key_heads
        self._mask_C1SL = like.new_zeros(len(caches), 1, slots * repeats, aligned(width)).masked_fill_(
            padding_CL[:, None, None], -torch.inf
        )
        self._own_slot_SS = like.new_full((slots, slots), -torch.inf).fill_diagonal_(0).repeat_interleave(repeats, 0)

    def prefill(self, adapter: Adapter, prompts: Sequence[Prompt]) -> torch.Tensor:
        """Write these prompts' keys and values into their caches, and return the hidden state after each prompt."""
        network = self._network
        tree = PrefixTree(network, prompts)
        paths = dict(zip(prompts, tree.paths, strict=True))
        caches, tree_indices = network.tensor(
            [(cache, index) for cache, prompt in enumerate(self._prompts) for index in paths.get(prompt, [])]
        ).T
        positions = tree.positions_L[tree_indices]

        def attend(layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
            for cached_CKLD, new in zip(self._keys_values[layer], (keys, values), strict=True):
                cached_CKLD[caches, :, positions] = new[tree_indices]
            return tree.attend(layer, queries, keys, values)

        return network.hidden_states(
            adapter, tree.ids_L, tree.positions_L, attend, network.tensor([path[-1] for path in tree.paths])
        )

    def extend(self, adapter: Adapter, tokens: Sequence[Token]) -> torch.Tensor:
        """Add each unfinished row's latest token to its slot, and return the hidden state after each of the tokens."""
        network = self._network
        slots = self._slots
        rows_R = network.tensor([token.row for token in tokens])
        end = self._prompt_width + (self._steps + 1) * slots
        self._make_room(rows_R, end)
        cache_R, slot_R, prompt_length_R = self._row_layout[rows_R].T
        mask_C1SL = self._mask_C1SL[..., :end]
        mask_C1SL[..., -slots:] = self._own_slot_SS
        # For each layer: all its keys, all its values, and the places where this step's keys and values go.
        views = [
            (*layer[..., :end, :], *layer[..., end - slots : end, :].transpose(2, 3)) for layer in self._keys_values
        ]
        # Attention runs on every slot. An empty slot is given the first row's token, and its output is thrown away.
        flat_slot_R = cache_R * slots + slot_R
        row_CS = rows_R.new_zeros(len(mask_C1SL) * slots)
        row_CS[flat_slot_R] = torch.arange(len(tokens), device=rows_R.device)
        in_slot_order = flat_slot_R.tolist() == list(range(len(row_CS)))
        shape = (len(mask_C1SL), slots, -1, network.head_size)

        def attend(layer: int, *projections: torch.Tensor) -> torch.Tensor:
            queries_CSHD, keys_CSKD, values_CSKD = (
                (by_row if in_slot_order else by_row.index_select(0, row_CS)).view(shape) for by_row in projections
            )
            keys_CKLD, values_CKLD, newest_keys_CSKD, newest_values_CSKD = views[layer]
            newest_keys_CSKD.copy_(keys_CSKD)
            newest_values_CSKD.copy_(values_CSKD)
            folded = queries_CSHD.unflatten(2, (network.key_heads, -1)).transpose(1, 2).flatten(2, 3)
            output: torch.Tensor = scaled_dot_product_attention(folded, keys_CKLD, values_CKLD, mask_C1SL)
            output = output.unflatten(2, (slots, -1)).transpose(1, 2).reshape(len(row_CS), -1, network.head_size)
            return output if in_slot_order else output.index_select(0, flat_slot_R)

        positions_R = prompt_length_R + self._steps
        self._steps += 1
        return network.for_decoding.hidden_states(
            adapter, network.tensor([token.id for token in tokens]), positions_R, attend
        )

    def _make_room(self, rows_R: torch.Tensor, needed_length: int) -> None:
        """Drop the caches whose rows have all finished, once they are a quarter of all. Grow full caches by half."""
        in_use, renumbered_R = self._row_layout[rows_R, 0].unique(return_inverse=True)
        if 4 * len(in_use) <= 3 * len(self._mask_C1SL):
            for layer, keys_values in enumerate(self._keys_values):
                self._keys_values[layer] = keys_values[:, in_use]
            self._mask_C1SL = self._mask_C1SL[in_use]
            self._row_layout[rows_R, 0] = renumbered_R
        length = self._keys_values[0].shape[-2]
        if needed_length > length:
            new_length = min(self._full_length, length + self._slots * max(16, self._steps // 2))
            for layer, keys_values in enumerate(self._keys_values):
                self._keys_values[layer] = pad(keys_values, (0, 0, 0, new_length - length))
            self._mask_C1SL = pad(self._mask_C1SL, (0, aligned(new_length) - aligned(length)))
