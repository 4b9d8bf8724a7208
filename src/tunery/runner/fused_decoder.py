"""The fast path's sampling. A prompt is read once and held once, however many rows answer it.

Tensor names end in their axes: R rows, U different prompts, G rows of one prompt, P a prompt's tokens, T an answer's,
H query heads, K key heads, Q query heads of one key, D head size, M the model's width, V vocabulary.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import torch

from tunery.engine.choice import Chooser, Token
from tunery.runner.fused import Fused, Lora
from tunery.runner.trees import Tree, passes


@torch.no_grad()
def decode(
    network: Fused, prompts: Sequence[list[int]], chooser: Chooser, tokens_at_once: int, on_progress: Callable[[], None]
) -> Iterator[list[Token]]:
    """Each step's tokens. Finished rows cost nothing."""
    adapter, distinct = network.adapter(), sorted(set(map(tuple, prompts)))
    numbers = {prompt: number for number, prompt in enumerate(distinct)}
    memory = _Memory(network, [len(prompt) for prompt in distinct], [numbers[tuple(prompt)] for prompt in prompts])
    read = []
    for some in passes(([prompt] for prompt in distinct), tokens_at_once):
        read.append(memory.read(adapter, some, [distinct[number] for number in some]))
        on_progress()
    hidden_RM = torch.cat(read)[memory.prompt_R]
    while True:
        yield (tokens := chooser.choose((network.head_VM @ hidden_RM.T).T.contiguous()))
        if not (going := {token.row: token.id for token in tokens if not token.finish_reason}):
            return
        hidden_RM = memory.extend(adapter, going)


class _Memory:
    """The keys and values of the prompts, and of each unfinished row's answer. Rows are held in no set order."""

    def __init__(self, network: Fused, lengths: list[int], prompt_of: list[int]) -> None:
        self._network = network
        like, outer = network.head_VM, (network.layers, 2)
        self._prompts = like.new_zeros(*outer, len(lengths), network.key_heads, max(lengths), network.head_size)
        self._answers = like.new_empty(*outer, len(prompt_of), network.key_heads, 0, network.head_size)
        beyond_UP = torch.arange(max(lengths), device=like.device) >= network.tensor(lengths)[:, None]
        self._padding_U11P = like.new_zeros(beyond_UP.shape).masked_fill_(beyond_UP, -torch.inf)[:, None, None]
        seen, seats = Counter[int](), []
        for prompt in prompt_of:
            seats.append(seen[prompt])
            seen[prompt] += 1
        self._group_size, self._rows, self._written = max(seen.values()), list(range(len(prompt_of))), 0
        self.prompt_R, self._seat_R = network.tensor(prompt_of), network.tensor(seats)
        self._start_R = network.tensor(lengths)[self.prompt_R]

    def read(self, adapter: list[list[Lora]], numbers: list[int], prompts: Sequence[Sequence[int]]) -> torch.Tensor:
        """Keeps the prompts, and gives the state after each."""
        network, tree = self._network, Tree(self._network, prompts)
        places = network.tensor([place for path in tree.places for place in path])
        owners = network.tensor([number for number, path in zip(numbers, tree.places, strict=True) for _ in path])
        positions = tree.positions_L[places]

        def attend(layer: int, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
            for held_UKPD, new in zip(self._prompts[layer], (keys, values), strict=True):
                held_UKPD[owners, :, positions] = new[places]
            return tree.attend(layer, queries, keys, values)

        return network.hidden(
            adapter, tree.ids_L, tree.positions_L, attend, network.tensor([path[-1] for path in tree.places])
        )

    def extend(self, adapter: list[list[Lora]], token_of: dict[int, int]) -> torch.Tensor:
        """Adds a token to each of these rows and forgets the others. The states come in the rows' order."""
        if len(token_of) < len(self._rows):
            self._keep(token_of)
        if self._written == self._answers.shape[4]:
            self._answers = torch.nn.functional.pad(self._answers, (0, 0, 0, max(32, self._written // 2)))
        network, positions_R = self._network, self._start_R + self._written
        self._written += 1
        ids_R, order_R = network.tensor([token_of[row] for row in self._rows]), network.tensor(self._rows).argsort()
        return network.hidden(adapter, ids_R, positions_R, self._attend, order_R)

    def _keep(self, rows: dict[int, int]) -> None:
        """The last rows move into the gaps, so that the rest are not copied."""
        gaps = [at for at, row in enumerate(self._rows[: len(rows)]) if row not in rows]
        movers = [at for at, row in enumerate(self._rows) if at >= len(rows) and row in rows]
        moved = dict(zip(gaps, movers, strict=True))
        order = [moved.get(at, at) for at in range(len(rows))]
        self._answers[:, :, gaps] = self._answers[:, :, movers]
        self._answers, self._rows = self._answers[:, :, : len(rows)], [self._rows[at] for at in order]
        self.prompt_R, self._seat_R, self._start_R = self.prompt_R[order], self._seat_R[order], self._start_R[order]
        needed, renumbered_R = self.prompt_R.unique(return_inverse=True)
        if 2 * len(needed) <= len(self._padding_U11P):
            self._prompts, self._padding_U11P = self._prompts[:, :, needed], self._padding_U11P[needed]
            self.prompt_R = renumbered_R

    def _attend(
        self, layer: int, queries_RHD: torch.Tensor, keys_RKD: torch.Tensor, values_RKD: torch.Tensor
    ) -> torch.Tensor:
        keys_RKTD, values_RKTD = self._answers[layer, :, :, :, : self._written]
        keys_RKTD[:, :, -1], values_RKTD[:, :, -1] = keys_RKD, values_RKD
        keys_UKPD, values_UKPD = self._prompts[layer]
        queries_RKQD = (queries_RHD * self._network.head_size**-0.5).unflatten(1, (self._network.key_heads, -1))
        on_prompt = self._by_row((self._by_prompt(queries_RKQD) @ keys_UKPD.mT).add_(self._padding_U11P))
        weights = torch.cat([on_prompt, queries_RKQD @ keys_RKTD.mT], -1).softmax(-1)
        weights_RKQP, weights_RKQT = weights.split([on_prompt.shape[-1], self._written], -1)
        return self._by_row(self._by_prompt(weights_RKQP) @ values_UKPD).add_(weights_RKQT @ values_RKTD).flatten(1, 2)

    def _by_prompt(self, each_RKQ: torch.Tensor) -> torch.Tensor:
        """A prompt's rows side by side, so that one product serves them all."""
        _, key_heads, *rest = each_RKQ.shape
        each_UKGQ = each_RKQ.new_zeros(len(self._padding_U11P), key_heads, self._group_size, *rest)
        each_UKGQ[self.prompt_R, :, self._seat_R] = each_RKQ
        return each_UKGQ.flatten(2, 3)

    def _by_row(self, each: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(each, 2, (self._group_size, -1))[self.prompt_R, :, self._seat_R]
