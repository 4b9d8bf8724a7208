"""Decodes a padded batch through transformers, for a model that the fast path does not cover.

Tensor names end in their axes: R rows, T tokens, V vocabulary.
"""

import inspect
from collections.abc import Iterator, Sequence

import torch
from transformers import DynamicCache

from tunery.engine.model import LoadedModel
from tunery.engine.sampling import Chooser, Sampling, Token


@torch.no_grad()
def decode(model: LoadedModel, prompts: Sequence[list[int]], sampling: Sampling) -> Iterator[list[Token]]:
    """Each step's tokens. Equal prompts are read once, and finished rows cost nothing."""
    network, cache = model.network, DynamicCache(config=model.network.config)
    chooser = Chooser(len(prompts), sampling, model.end_ids)
    # `make gpu-check` also runs on releases of transformers that know only the older name.
    cache_argument = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"

    def tensor(values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values, device=network.device)

    def forward(ids_RT: torch.Tensor, mask_RT: torch.Tensor) -> torch.Tensor:
        positions_RT = (mask_RT.cumsum(1) - 1).clamp(min=0)[:, -ids_RT.shape[1] :]
        logits_RTV: torch.Tensor = network(
            input_ids=ids_RT,
            attention_mask=mask_RT,
            position_ids=positions_RT,
            use_cache=True,
            logits_to_keep=1,
            **{cache_argument: cache},
        ).logits
        return logits_RTV[:, -1]

    distinct = list(dict.fromkeys(map(tuple, prompts)))
    width = max(map(len, distinct))
    mask_RT = tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in distinct])
    logits_RV = forward(tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in distinct]), mask_RT)
    source_R = tensor([distinct.index(tuple(prompt)) for prompt in prompts])
    cache.batch_select_indices(source_R)
    logits_RV, mask_RT = logits_RV[source_R], mask_RT[source_R]
    while True:
        yield (tokens := chooser.choose(logits_RV))
        if not (going := [at for at, token in enumerate(tokens) if not token.finish_reason]):
            return
        if len(going) < len(tokens):
            cache.batch_select_indices(tensor(going))
        mask_RT = torch.nn.functional.pad(mask_RT[going], (0, 1), value=1)
        logits_RV = forward(tensor([[tokens[at].id] for at in going]), mask_RT)
