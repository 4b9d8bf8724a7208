"""A training pool's usual decoder. It prefills a prompt once, and holds its KV cache once for the rows that answer it.

At a training step, where many rows answer each prompt, it has the smallest KV cache of the decoders, and with long
prompts is the fastest (see `benchmarks/decoders.py`). It runs on the fast path and on the general path. `padded.py`
takes the models that cannot share prefixes.

Rows with the same prompt share one KV cache, in which each row has a slot. A cache holds the prompt's keys and values,
followed by those of the answers, interleaved. With three slots:

    prompt ... | a1 b1 c1 | a2 b2 c2 | ...

One call of attention then serves every row, and a mask hides each slot's tokens from the other slots. A recurrent layer
has no KV cache, and each row gets a copy of its state after the prompt.

Tensor names end in their axes: R rows, C caches, S slots, L tokens in a cache, H query heads, K key heads, D head size,
M the model's width, I inputs, V vocabulary.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from tunery.engine.tokens import Token
from tunery.learner.fast.network import FusedNetwork
from tunery.learner.network import Attention, Network, Recurrence, State
from tunery.learner.passes import split_into_passes
from tunery.learner.trees import PrefixTree, aligned
from tunery.schemas.models import HardwareProfile

# A row's attention also passes over the other slots' tokens, so the longer the answers, the fewer slots a cache has.
ANSWER_TOKENS_IN_A_CACHE = 1024

Prompt = tuple[int, ...]


@dataclass(frozen=True)
class Step:
    """One decoding step of one batch, which has not been run yet. On the fast path, running it twice does no harm."""

    network: Network
    adapter: Any
    ids_R: torch.Tensor
    positions_R: torch.Tensor
    layout: "_Layout"


def run_steps(steps: Sequence[Step]) -> Sequence[torch.Tensor]:
    """Return each step's logits. They share the matrix products. Only a `FusedNetwork` can mix their adapters."""
    step = steps[0] if len(steps) == 1 else _joined(steps)
    hidden_RM = step.network.hidden_states(step.adapter, step.ids_R, step.positions_R, step.layout)
    return step.network.head.logits(hidden_RM).split_with_sizes([len(each.ids_R) for each in steps])


def _joined(steps: Sequence[Step]) -> Step:
    """Return one step with the rows of all. Each row still has its own adapter, and attends to its own cache."""
    counts = [len(step.ids_R) for step in steps]

    def attend(layer: Attention, *projections: torch.Tensor) -> torch.Tensor:
        parts = zip(steps, *(by_row.split_with_sizes(counts) for by_row in projections), strict=True)
        return torch.cat([step.layout.attend(layer, *own) for step, *own in parts])

    def recur(layer: Recurrence, inputs_RI: torch.Tensor) -> torch.Tensor:
        parts = zip(steps, inputs_RI.split_with_sizes(counts), strict=True)
        return torch.cat([step.layout.recur(layer, own) for step, own in parts])

    return Step(
        steps[0].network,
        _joined_adapter(steps),
        torch.cat([step.ids_R for step in steps]),
        torch.cat([step.positions_R for step in steps]),
        _Layout(attend, recur),
    )


def _joined_adapter(steps: Sequence[Step]) -> Any:
    """Return the adapter of a joined step. Neighbouring steps that have one adapter share its products."""
    groups = [list(group) for _, group in groupby(steps, key=lambda step: id(step.adapter))]
    if len(groups) == 1:
        return steps[0].adapter
    network = steps[0].network
    assert isinstance(network, FusedNetwork)
    counts = [sum(len(step.ids_R) for step in group) for group in groups]
    return network.side_by_side([group[0].adapter for group in groups], counts)


class FusedDecoder:
    """Computes one batch's logits. It leaves the network alone until its first `prefill`.

    `adapter` is what the network's `adapter` returns. `most_slots` limits the rows that share a cache.
    """

    def __init__(
        self,
        hardware: HardwareProfile,
        network: Network,
        adapter: Any,
        prompts: Sequence[list[int]],
        max_tokens: int,
        rounds: bool,
        most_slots: int,
    ) -> None:
        self._network = network
        self._adapter = adapter
        self._max_tokens = max_tokens
        self._rounds = rounds
        self._rows = rows = list(map(tuple, prompts))
        self._slots = slots = _slots_per_cache(rows, max_tokens, hardware.sampling_tokens, most_slots)
        self.cache_tokens = _full_size(rows, slots, max_tokens)  # the most that it can come to hold
        distinct = sorted(set(rows))
        passes = split_into_passes(([prompt] for prompt in distinct), hardware.training_tokens)
        self._passes = [[distinct[index] for index in indices] for indices in passes]
        self._last_hidden: dict[Prompt, torch.Tensor] = {}
        self._caches: _SharedCaches | None = None

    @property
    def prefills_left(self) -> int:
        return len(self._passes)

    def prefill(self) -> torch.Tensor | None:
        """Prefill one pass of prompts. After the last pass, return the logits of each row's first token."""
        decoding = self._network.for_decoding(self._rounds)
        if not self._caches:
            # Packed weights in float32 gain nothing on a pass of many tokens.
            prefilling = decoding if self._rounds and self._network.can_round else self._network
            self._caches = _SharedCaches(prefilling, self._rows, self._slots, self._max_tokens)
        prompts = self._passes.pop(0)
        self._last_hidden.update(zip(prompts, self._caches.prefill(self._adapter, prompts), strict=True))
        if self._passes:
            return None
        return decoding.head.logits(torch.stack([self._last_hidden[prompt] for prompt in self._rows]))

    def next_step(self, tokens: Sequence[Token]) -> Step:
        """Return the step that takes each unfinished row's latest token. Finished rows leave the matrix products."""
        assert self._caches
        return Step(self._network.for_decoding(self._rounds), self._adapter, *self._caches.extend(tokens))

    def close(self) -> None:
        """Free the KV caches."""
        if self._caches:
            self._caches.clear()


def _full_size(prompts: Sequence[Prompt], slots: int, max_tokens: int) -> int:
    """Return the tokens in all of a batch's caches when they are full. Empty slots take room too."""
    caches = sum(-(-count // slots) for count in Counter(prompts).values())
    return caches * (max(map(len, prompts)) + slots * max_tokens)


def _slots_per_cache(prompts: Sequence[Prompt], max_tokens: int, cache_tokens: int, most_slots: int) -> int:
    """Return the most slots with which all the caches, when full, fit in `cache_tokens`."""
    most = min(ANSWER_TOKENS_IN_A_CACHE // max_tokens, max(Counter(prompts).values()), most_slots)
    return next((slots for slots in range(most, 1, -1) if _full_size(prompts, slots, max_tokens) <= cache_tokens), 1)


class _SharedCaches:
    """The KV caches of one batch. A prompt that has more rows than a cache has slots gets several caches."""

    def __init__(self, network: Network, prompts: list[Prompt], slots: int, max_tokens: int) -> None:
        self._network = network
        self._slots = slots
        rows_placed = Counter[Prompt]()
        caches: dict[tuple[Prompt, int], int] = {}  # the index of each copy of each prompt
        row_layout = []
        for prompt in prompts:
            copy, slot = divmod(rows_placed[prompt], slots)
            row_layout.append((caches.setdefault((prompt, copy), len(caches)), slot))
            rows_placed[prompt] += 1
        self._row_prompts = prompts
        self._cache_prompts = [prompt for prompt, _ in caches]
        self._row_layout = network.tensor(row_layout)  # for each row: its cache and its slot
        self._prompt_lengths_C = network.tensor(list(map(len, self._cache_prompts)))
        self._prompt_width = width = max(map(len, prompts))  # shorter prompts are padded to this
        self._steps = 0
        self._length = width  # the tokens for which each cache has room
        self._full_length = width + (max_tokens - 1) * slots  # an answer's last token is never fed back in
        # Each layer has a tensor of its own, so that growing the caches copies only one layer at a time.
        self._keys_values: dict[Hashable, torch.Tensor] = {}
        self._states: dict[Recurrence, State] = {}

    def prefill(self, adapter: Any, prompts: Sequence[Prompt]) -> torch.Tensor:
        """Write these prompts' keys and values into their caches, and return the hidden state after each prompt."""
        network = self._network
        tree = PrefixTree(network, prompts)
        places = {prompt: index for index, prompt in enumerate(prompts)}
        cached_tokens = [
            (cache, index)
            for cache, prompt in enumerate(self._cache_prompts)
            if prompt in places
            for index in tree.paths[places[prompt]]
        ]
        caches, tree_indices = network.tensor(cached_tokens).T
        positions = tree.positions_L[tree_indices]
        rows = [(row, places[prompt]) for row, prompt in enumerate(self._row_prompts) if prompt in places]
        rows_R, sequences_R = network.tensor(rows).T

        def attend(layer: Attention, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
            if layer.cache_key not in self._keys_values:
                shape = (2, len(self._cache_prompts), keys.shape[1], self._length, keys.shape[2])
                self._keys_values[layer.cache_key] = keys.new_zeros(shape)
            for cached_CKLD, new in zip(self._keys_values[layer.cache_key], (keys, values), strict=True):
                cached_CKLD[caches, :, positions] = new[tree_indices]
            return tree.attend(layer, queries, keys, values)

        def recur(layer: Recurrence, inputs_LI: torch.Tensor) -> torch.Tensor:
            if layer not in self._states:
                self._states[layer] = layer.empty_state(len(self._row_prompts))
            outputs, state = tree.segments.outputs_and_states(layer, inputs_LI)
            for kept, new in zip(self._states[layer], state, strict=True):
                kept[rows_R] = new[sequences_R]
            return outputs

        last_indices = network.tensor([path[-1] for path in tree.paths])
        return network.hidden_states(adapter, tree.ids_L, tree.positions_L, _Layout(attend, recur), last_indices)

    def extend(self, tokens: Sequence[Token]) -> tuple[torch.Tensor, torch.Tensor, "_Layout"]:
        """Return the tokens' ids and positions, and the layout that adds each token to its row's slot."""
        network = self._network
        slots = self._slots
        rows_R = network.tensor([token.row for token in tokens])
        end = self._prompt_width + (self._steps + 1) * slots
        self._make_room(rows_R, end)
        cache_count = len(self._prompt_lengths_C)
        cache_R, slot_R = self._row_layout[rows_R].T
        # Attention runs on every slot. An empty slot is given the first row's token, and its output is thrown away.
        flat_slot_R = cache_R * slots + slot_R
        row_CS = rows_R.new_zeros(cache_count * slots)
        row_CS[flat_slot_R] = torch.arange(len(tokens), device=rows_R.device)
        in_slot_order = flat_slot_R.tolist() == list(range(len(row_CS)))
        mask_for = cache(partial(self._mask, end, self._steps))  # layers of one kind share their mask

        def attend(layer: Attention, *projections: torch.Tensor) -> torch.Tensor:
            queries_CSHD, keys_CSKD, values_CSKD = (
                (by_row if in_slot_order else by_row.index_select(0, row_CS)).unflatten(0, (cache_count, slots))
                for by_row in projections
            )
            keys_CKLD, values_CKLD = self._keys_values[layer.cache_key][..., :end, :]
            keys_CKLD[:, :, -slots:] = keys_CSKD.transpose(1, 2)
            values_CKLD[:, :, -slots:] = values_CSKD.transpose(1, 2)
            mask_C1SL = mask_for(layer.window, queries_CSHD.shape[2] // keys_CSKD.shape[2])
            output = _attend_slots(layer, queries_CSHD, keys_CKLD, values_CKLD, mask_C1SL).flatten(0, 1)
            return output if in_slot_order else output.index_select(0, flat_slot_R)

        def recur(layer: Recurrence, inputs_RI: torch.Tensor) -> torch.Tensor:
            state = self._states[layer]
            outputs, new_state = layer.advance(tuple(part[rows_R] for part in state), inputs_RI[:, None])
            for kept, new in zip(state, new_state, strict=True):
                kept[rows_R] = new
            return outputs[:, 0]

        ids_R = network.tensor([token.id for token in tokens])
        positions_R = self._prompt_lengths_C[cache_R] + self._steps
        self._steps += 1
        return ids_R, positions_R, _Layout(attend, recur)

    def clear(self) -> None:
        self._keys_values.clear()
        self._states.clear()

    def _mask(self, end: int, steps: int, window: int | None, repeats: int) -> torch.Tensor:
        """Return this step's mask, with `repeats` rows for each slot. It omits the first tokens if no row sees them."""
        lengths_C1 = self._prompt_lengths_C[:, None]
        columns_L = torch.arange(aligned(end), device=lengths_C1.device)
        in_answers_L = columns_L - self._prompt_width
        own_slot_SL = in_answers_L % self._slots == columns_L[: self._slots, None]
        visible_CSL = torch.where(in_answers_L < 0, (columns_L < lengths_C1)[:, None], own_slot_SL)
        start = 0
        if window:
            positions_CL = torch.where(in_answers_L < 0, columns_L, lengths_C1 + in_answers_L // self._slots)
            visible_CSL &= (positions_CL > lengths_C1 + steps - window)[:, None]
            start = max(0, aligned(min(map(len, self._cache_prompts)) + steps - window + 1) - aligned(1))
        mask_CSL = torch.zeros_like(visible_CSL, dtype=self._network.dtype).masked_fill_(~visible_CSL, -torch.inf)
        return mask_CSL.repeat_interleave(repeats, 1)[:, None, :, start:end]

    def _make_room(self, rows_R: torch.Tensor, needed_length: int) -> None:
        """Drop the caches whose rows have all finished, once they are a quarter of all. Grow full caches by half."""
        in_use, renumbered_R = self._row_layout[rows_R, 0].unique(return_inverse=True)
        if 4 * len(in_use) <= 3 * len(self._prompt_lengths_C):
            for key, keys_values in self._keys_values.items():
                self._keys_values[key] = keys_values[:, in_use]
            self._prompt_lengths_C = self._prompt_lengths_C[in_use]
            self._row_layout[rows_R, 0] = renumbered_R
        if needed_length > self._length:
            new_length = min(self._full_length, self._length + self._slots * max(16, self._steps // 2))
            for key, keys_values in self._keys_values.items():
                self._keys_values[key] = pad(keys_values, (0, 0, 0, new_length - self._length))
            self._length = new_length


@dataclass(frozen=True)
class _Layout:
    """A `Layout` that is made of two functions."""

    attend: Callable[..., torch.Tensor]
    recur: Callable[..., torch.Tensor]


def _attend_slots(
    layer: Attention,
    queries_CSHD: torch.Tensor,
    keys_CKLD: torch.Tensor,
    values_CKLD: torch.Tensor,
    mask_C1SL: torch.Tensor,
) -> torch.Tensor:
    """Attend from each slot's new token to as many of its cache's last tokens as the mask covers."""
    slots = queries_CSHD.shape[1]
    key_heads = keys_CKLD.shape[1]
    keys_CKLD = keys_CKLD[:, :, -mask_C1SL.shape[-1] :]
    values_CKLD = values_CKLD[:, :, -mask_C1SL.shape[-1] :]
    # As in `PrefixTree`, the heads that share a key are passed as more queries.
    folded_CKSD = queries_CSHD.unflatten(2, (key_heads, -1)).transpose(1, 2).flatten(2, 3)
    if layer.sinks_H is None:
        output_CKSD = scaled_dot_product_attention(folded_CKSD, keys_CKLD, values_CKLD, mask_C1SL, scale=layer.scale)
    else:
        scores_CKSL = ((folded_CKSD * layer.scale) @ keys_CKLD.mT).add_(mask_C1SL)
        sinks_CKS1 = layer.sinks_H.view(key_heads, -1, 1).repeat(len(scores_CKSL), 1, slots, 1)
        output_CKSD = torch.cat([scores_CKSL, sinks_CKS1], -1).softmax(-1)[..., :-1] @ values_CKLD
    return torch.unflatten(output_CKSD, 2, (slots, -1)).transpose(1, 2).flatten(2, 3)
