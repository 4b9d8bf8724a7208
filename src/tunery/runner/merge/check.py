"""Measures how much of an adapter's update survives merging, on the adapter's own answers to probe prompts.

Tensor names end in their axes: T answer tokens, K likeliest tokens.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch.nn.utils.rnn import pad_sequence

from tunery.engine.model import LoadedModel
from tunery.engine.sampling import Sampling
from tunery.memory.footprints import MERGE_ANSWER_TOKENS, MERGE_PROMPTS_AT_ONCE
from tunery.runner.rollouts.decoder import decode
from tunery.schemas.attempts import Probe
from tunery.schemas.deployments import MergeCheck

ANSWER_TOKENS = MERGE_ANSWER_TOKENS
LIKELIEST = 8
MAX_SHARE_LOST = 0.1
# Float32's own rounding reaches this in a deep model, and no answer depends on it.
NEGLIGIBLE = 1e-4


def keeps_update(check: MergeCheck) -> bool:
    return check.error <= max(MAX_SHARE_LOST * check.update, NEGLIGIBLE)


class Yardstick:
    """Make it while the model has the adapter on. It then measures whatever the model is changed into.

    The adapter's log-probabilities are taken inside `precisely`, which may make the model compute in a wider type.
    """

    def __init__(
        self,
        model: LoadedModel,
        prompts: Sequence[list[int]],
        on_progress: Callable[[], None],
        precisely: AbstractContextManager[None] | None = None,
    ) -> None:
        self._network = model.network
        self._on_progress = on_progress
        self._prompts = prompts
        self.answers: list[list[int]] = [[] for _ in prompts]
        # Through transformers: the fast path reads the weights directly, and would not see the adapter's hooks.
        for step in decode(model, prompts, Sampling(ANSWER_TOKENS, temperature=0)):
            for token in step:
                self.answers[token.row].append(token.id)
            on_progress()
        with precisely or nullcontext():
            self._expected = self._logprobs().topk(LIKELIEST)

    @property
    def probes(self) -> list[Probe]:
        by_answer = self._expected.values.split(list(map(len, self.answers)))
        return [
            Probe(token_ids=prompt, logprob=top_TK[0, 0].item())
            for prompt, top_TK in zip(self._prompts, by_answer, strict=True)
        ]

    def distance(self) -> float:
        """The root-mean-square difference from the adapter's log-probabilities; infinite after an overflow."""
        gaps_TK = self._logprobs().gather(1, self._expected.indices) - self._expected.values
        distance = gaps_TK.square().mean().sqrt().item()
        return distance if math.isfinite(distance) else math.inf

    def _logprobs(self) -> torch.Tensor:
        """Several prompts share a pass, since each pass works out every layer's merged weights anew."""
        pairs = list(zip(self._prompts, self.answers, strict=True))
        firsts = range(0, len(pairs), MERGE_PROMPTS_AT_ONCE)
        return torch.cat([self._one_pass(pairs[first : first + MERGE_PROMPTS_AT_ONCE]) for first in firsts])

    @torch.no_grad()
    def _one_pass(self, pairs: Sequence[tuple[list[int], list[int]]]) -> torch.Tensor:
        network = self._network
        # Padding follows the tokens, so none of them attends to it.
        ids = pad_sequence([torch.tensor(prompt + answer[:-1]) for prompt, answer in pairs], batch_first=True)
        wanted = [
            (row, len(prompt) - 1 + at) for row, (prompt, answer) in enumerate(pairs) for at in range(len(answer))
        ]
        rows_T, places_T = torch.tensor(wanted, device=network.device).T
        head = network.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0][rows_T, places_T]):
            logits: torch.Tensor = network(input_ids=ids.to(network.device), use_cache=False).logits
        self._on_progress()
        return logits.float().log_softmax(-1)
