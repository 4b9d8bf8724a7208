"""Measures how much of an adapter's update survives merging, on the adapter's own answers to probe prompts.

Tensor names end in their axes: T answer tokens, K likeliest tokens.
"""

import math
from collections.abc import Callable, Sequence

import torch

from tunery.engine.choice import Sampling
from tunery.engine.model import LoadedModel
from tunery.runner.sampler import sample
from tunery.schemas.attempts import Probe
from tunery.schemas.deployments import MergeCheck

ANSWER_TOKENS = 16
LIKELIEST = 8
MAX_SHARE_LOST = 0.1
# Float32's own rounding reaches this in a deep model, and no answer depends on it.
NEGLIGIBLE = 1e-4


def keeps_update(check: MergeCheck) -> bool:
    return check.error <= max(MAX_SHARE_LOST * check.update, NEGLIGIBLE)


class Yardstick:
    """Make it while the model has the adapter on. It then measures whatever the model is changed into."""

    def __init__(self, model: LoadedModel, prompts: Sequence[list[int]], on_progress: Callable[[], None]) -> None:
        self._network = model.network
        self._on_progress = on_progress
        self._samples = list(sample(model, prompts, Sampling(ANSWER_TOKENS, temperature=0), on_progress))
        self._expected = [logprobs.topk(LIKELIEST) for logprobs in self._logprobs()]

    @property
    def probes(self) -> list[Probe]:
        return [
            Probe(token_ids=answer.prompt_ids, logprob=top.values[0, 0].item())
            for answer, top in zip(self._samples, self._expected, strict=True)
        ]

    def distance(self) -> float:
        """The root-mean-square difference from the adapter's log-probabilities; infinite after an overflow."""
        gaps_TK = torch.cat(
            [
                found.gather(1, top.indices) - top.values
                for found, top in zip(self._logprobs(), self._expected, strict=True)
            ]
        )
        distance = gaps_TK.square().mean().sqrt().item()
        return distance if math.isfinite(distance) else math.inf

    @torch.no_grad()
    def _logprobs(self) -> list[torch.Tensor]:
        rows = []
        for answer in self._samples:
            ids = torch.tensor([answer.prompt_ids + [t.id for t in answer.tokens[:-1]]], device=self._network.device)
            logits = self._network(input_ids=ids, logits_to_keep=len(answer.tokens), use_cache=False).logits[0]
            rows.append(logits.float().log_softmax(-1))
            self._on_progress()
        return rows
