"""The fast path's sampling. A prompt is read once, however many rows answer it.

Rows sit on benches. A bench holds one copy of a prompt's keys and values, followed by those of its rows' answers, a
token from each seat in turn. One call of attention then serves every row, and a mask keeps the seats apart.

Tensor names end in their axes: R rows, B benches, S seats, L tokens on a bench, H query heads, K key heads, D head
size, M the model's width.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from tunery.engine.linear import linear
from tunery.engine.model import LoadedModel
from tunery.engine.sampling import Chooser, Sampling, Token
from tunery.learner.fused import Adapter, Fused
from tunery.learner.trees import Tree, aligned, passes

# A row's attention passes over its neighbours' tokens too, so the longer the answers, the fewer the seats.
ANSWER_TOKENS_ON_A_BENCH = 1024


@torch.inference_mode()
def decode(
    model: LoadedModel,
    network: Fused,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    on_progress: Callable[[], None],
) -> Iterator[list[Token]]:
    """Each step's tokens. Finished rows leave the matrix products."""
    chooser, adapter = Chooser(len(prompts), sampling, model.end_ids), network.adapter()
    rows = list(map(tuple, prompts))
    benches = _Benches(
        network, rows, _seats(rows, sampling.max_tokens, model.hardware.sampling_tokens), sampling.max_tokens
    )
    distinct, after = sorted(set(benches.prompts)), dict[tuple[int, ...], torch.Tensor]()
    for numbers in passes(([prompt] for prompt in distinct), model.hardware.training_tokens):
        some = [distinct[number] for number in numbers]
        after |= dict(zip(some, benches.read(adapter, some), strict=True))
        on_progress()
    hidden_RM = torch.stack([after[tuple(prompt)] for prompt in prompts])
    while True:
        yield (tokens := chooser.choose(linear(hidden_RM, network.for_decoding.head_VM)))
        if not (going := [token for token in tokens if not token.finish_reason]):
            return
        hidden_RM = benches.extend(adapter, going)


def _seats(prompts: Sequence[tuple[int, ...]], max_tokens: int, cache_tokens: int) -> int:
    """Return how many rows may share a prompt if the full cache is to fit `cache_tokens`. Empty seats count too."""
    counts, width = Counter(prompts).values(), max(map(len, prompts))
    for seats in range(min(ANSWER_TOKENS_ON_A_BENCH // max_tokens, max(counts)), 1, -1):
        if sum(-(-count // seats) for count in counts) * (width + seats * max_tokens) <= cache_tokens:
            return seats
    return 1


class _Benches:
    def __init__(self, network: Fused, prompts: list[tuple[int, ...]], seats: int, max_tokens: int) -> None:
        self._network, like = network, network.head_VM
        self._seats = seats
        seated, benches, places = Counter[tuple[int, ...]](), dict[tuple[tuple[int, ...], int], int](), []
        for prompt in prompts:
            copy, seat = divmod(seated[prompt], seats)
            places.append((benches.setdefault((prompt, copy), len(benches)), seat, len(prompt)))
            seated[prompt] += 1
        self.prompts = [prompt for prompt, _ in benches]
        self._places = network.tensor(places)  # for each row: its bench, its seat and its prompt's length
        self._width, self._written = max(map(len, prompts)), 0
        self._full_length = self._width + (max_tokens - 1) * seats  # an answer's last token is never read
        # A tensor for each layer, so that growing the cache copies only one layer at a time.
        shape = (2, len(benches), network.key_heads, self._width, network.head_size)
        self._memory = [like.new_zeros(shape) for _ in range(network.layers)]
        beyond_BL = torch.arange(aligned(self._width), device=like.device) >= network.tensor(
            [[len(p)] for p in self.prompts]
        )
        # As in a tree, the heads that share a key are passed as more queries.
        repeats = network.heads // network.key_heads
        self._mask_B1SL = like.new_zeros(len(benches), 1, seats * repeats, aligned(self._width)).masked_fill_(
            beyond_BL[:, None, None], -torch.inf
        )
        self._own_SS = like.new_full((seats, seats), -torch.inf).fill_diagonal_(0).repeat_interleave(repeats, 0)

    def read(self, adapter: Adapter, prompts: Sequence[tuple[int, ...]]) -> torch.Tensor:
        """Puts these prompts on their benches, and gives the state after each."""
        network, tree = self._network, Tree(self._network, prompts)
        path_of = dict(zip(prompts, tree.places, strict=True))
        pairs = [(bench, place) for bench, prompt in enumerate(self.prompts) for place in path_of.get(prompt, [])]
        benches, places = network.tensor(pairs).T
        positions = tree.positions_L[places]

        def attend(layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
            for held_BKLD, new in zip(self._memory[layer], (keys, values), strict=True):
                held_BKLD[benches, :, positions] = new[places]
            return tree.attend(layer, queries, keys, values)

        return network.hidden(
            adapter, tree.ids_L, tree.positions_L, attend, network.tensor([path[-1] for path in tree.places])
        )

    def extend(self, adapter: Adapter, tokens: Sequence[Token]) -> torch.Tensor:
        """Gives the state after each of these tokens. The other rows have finished."""
        network, seats, rows_R = self._network, self._seats, self._network.tensor([token.row for token in tokens])
        self._make_room(rows_R, end := self._width + (self._written + 1) * seats)
        bench_R, seat_R, length_R = self._places[rows_R].T
        mask_B1SL, shape = self._mask_B1SL[..., :end], (len(self._mask_B1SL), seats, -1, network.head_size)
        mask_B1SL[..., -seats:] = self._own_SS
        held = [(*layer[..., :end, :], *layer[..., end - seats : end, :].transpose(2, 3)) for layer in self._memory]
        # An empty seat is given the first row's token, and what it reads is thrown away.
        place_R, row_BS = bench_R * seats + seat_R, rows_R.new_zeros(shape[0] * seats)
        row_BS[place_R] = torch.arange(len(tokens), device=rows_R.device)
        full = place_R.tolist() == list(range(len(row_BS)))

        def attend(layer: int, *new: torch.Tensor) -> torch.Tensor:
            queries_BSHD, keys_BSKD, values_BSKD = (
                (each if full else each.index_select(0, row_BS)).view(shape) for each in new
            )
            keys_BKLD, values_BKLD, newest_keys_BSKD, newest_values_BSKD = held[layer]
            newest_keys_BSKD.copy_(keys_BSKD)
            newest_values_BSKD.copy_(values_BSKD)
            folded = queries_BSHD.unflatten(2, (network.key_heads, -1)).transpose(1, 2).flatten(2, 3)
            read: torch.Tensor = scaled_dot_product_attention(folded, keys_BKLD, values_BKLD, mask_B1SL)
            read = read.unflatten(2, (seats, -1)).transpose(1, 2).reshape(len(row_BS), -1, network.head_size)
            return read if full else read.index_select(0, place_R)

        self._written += 1
        return network.for_decoding.hidden(
            adapter, network.tensor([token.id for token in tokens]), length_R + self._written - 1, attend
        )

    def _make_room(self, rows_R: torch.Tensor, tokens: int) -> None:
        """Grow the cache by half when it is full, and drop the empty benches once they are a quarter of them."""
        taken, renumbered_R = self._places[rows_R, 0].unique(return_inverse=True)
        if 4 * len(taken) <= 3 * len(self._mask_B1SL):
            for layer, memory in enumerate(self._memory):
                self._memory[layer] = memory[:, taken]
            self._mask_B1SL = self._mask_B1SL[taken]
            self._places[rows_R, 0] = renumbered_R
        if tokens > (length := self._memory[0].shape[-2]):
            grown = min(self._full_length, length + self._seats * max(16, self._written // 2))
            for layer, memory in enumerate(self._memory):
                self._memory[layer] = pad(memory, (0, 0, 0, grown - length))
            self._mask_B1SL = pad(self._mask_B1SL, (0, aligned(grown) - aligned(length)))
