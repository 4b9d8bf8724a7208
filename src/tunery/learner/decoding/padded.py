"""The plain decoder: a padded batch through transformers' own forward pass, with the network left as it is.

It samples for a job whose model cannot share a prompt's KV cache, and for the merge check, whose adapter is applied by
hooks. No other decoder can do either (`benchmarks/decoders.py` compares their speed):

- `fused.py` replaces the network's attention, and on the fast path reads its weights directly, past any hook.
- The embedded engine's batcher replaces the network's linear layers and attention, after which it cannot be trained.
- transformers' `generate` prefills a prompt again for each row that answers it, keeps computing finished rows, and
  draws tokens in another way, so that a seed would give other answers.

Tensor names end in their axes: R rows, T tokens, V vocabulary.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from transformers import DynamicCache

from tunery.engine.grammar import GrammarStates
from tunery.engine.model import LoadedModel
from tunery.engine.sampling import TokenSampler
from tunery.engine.tokens import SamplingParams, Token

Applying = Callable[[], AbstractContextManager[None]]  # the network applies an adapter inside this context


@torch.no_grad()
def decode(
    model: LoadedModel,
    prompts: Sequence[list[int]],
    sampling: SamplingParams,
    grammar_states: GrammarStates | None = None,
    applying_adapter: Applying = nullcontext,
) -> Iterator[list[Token]]:
    """Yield each decoding step's tokens. Equal prompts are prefilled once, and finished rows cost nothing.

    Each pass runs inside `applying_adapter()`, so others may use the network between two steps.
    """
    token_sampler = TokenSampler(len(prompts), sampling, model.end_ids, grammar_states)
    decoder = PaddedDecoder(model, prompts, sampling.max_tokens, applying_adapter)
    logits_RV = decoder.prefill()
    while True:
        tokens = token_sampler.choose(logits_RV)
        yield tokens
        unfinished = [token for token in tokens if not token.finish_reason]
        if not unfinished:
            return
        logits_RV = decoder.extend(unfinished)


class PaddedDecoder:
    """Computes one batch's logits. It leaves the network alone until `prefill`."""

    def __init__(self, model: LoadedModel, prompts: Sequence[list[int]], max_tokens: int, applying: Applying) -> None:
        self.cache_tokens = len(prompts) * (max(map(len, prompts)) + max_tokens)  # the most that it can come to hold
        self.prefills_left = 1
        self._network = model.network
        self._prompts = prompts
        self._applying = applying
        self._rows = list(range(len(prompts)))  # those that the cache holds
        self._cache: Any = None

    def prefill(self) -> torch.Tensor:
        """Return the logits of each row's first token."""
        self._cache = DynamicCache(config=self._network.config)
        distinct = list(dict.fromkeys(map(tuple, self._prompts)))
        width = max(map(len, distinct))
        self._mask_RT = self._tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in distinct])
        logits_RV = self._forward(self._tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in distinct]))
        # Each row gets a copy of its prompt's KV cache.
        source_R = self._tensor([distinct.index(tuple(prompt)) for prompt in self._prompts])
        self._cache.reorder_cache(source_R)
        self._mask_RT = self._mask_RT[source_R]
        self.prefills_left = 0
        return logits_RV[source_R]

    def extend(self, tokens: Sequence[Token]) -> torch.Tensor:
        """Take each unfinished row's latest token, and return the logits of its next."""
        kept = [self._rows.index(token.row) for token in tokens]
        if len(kept) < len(self._rows):
            self._cache.reorder_cache(self._tensor(kept))
        self._rows = [token.row for token in tokens]
        self._mask_RT = torch.nn.functional.pad(self._mask_RT[kept], (0, 1), value=1)
        return self._forward(self._tensor([[token.id] for token in tokens]))

    def close(self) -> None:
        """Free the KV cache."""
        self._cache = None

    def _tensor(self, values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values, device=self._network.device)

    def _forward(self, ids_RT: torch.Tensor) -> torch.Tensor:
        network = self._network
        # `make gpu-check` also runs on releases of transformers that know only the older name.
        cache_argument = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"
        positions_RT = (self._mask_RT.cumsum(1) - 1).clamp(min=0)[:, -ids_RT.shape[1] :]
        with self._applying():
            logits_RTV: torch.Tensor = network(
                input_ids=ids_RT,
                attention_mask=self._mask_RT,
                position_ids=positions_RT,
                use_cache=True,
                logits_to_keep=1,
                **{cache_argument: self._cache},
            ).logits
        return logits_RTV[:, -1]
