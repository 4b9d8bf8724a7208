"""Samples whole answers from an adapter in training, in batches that fit the KV cache.

A batch advances a step at a time, and several batches can take a step in one pass through the network.

Tensor names end in their axes: R rows, V vocabulary.
"""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from tunery.engine.grammar import Grammar, GrammarStates
from tunery.engine.model import LoadedModel
from tunery.engine.sampling import GREEDY_BELOW, TokenSampler
from tunery.engine.tokens import RowParams, SamplingParams, Token, batch_rows, offset_seed
from tunery.learner.decoding.fused import FusedDecoder, Step, run_steps
from tunery.learner.decoding.padded import Applying, PaddedDecoder
from tunery.learner.fast.network import FusedNetwork
from tunery.learner.general.network import GeneralNetwork
from tunery.learner.network import LoraWeights
from tunery.learner.paths import network_for


def sample(
    model: LoadedModel,
    weights: LoraWeights,
    prompts: Sequence[list[int]],
    sampling: SamplingParams,
    on_progress: Callable[[], None] = lambda: None,
    grammars: Sequence[Grammar | None] = (),
    may_round: bool = False,
) -> list[list[Token]]:
    """Return one answer to each prompt. `Batch` describes the arguments."""
    answers = []
    for batch in in_batches(model, weights, prompts, sampling, grammars, may_round):
        while not batch.is_done:
            advance([batch])
            on_progress()
        batch.drop_cache()
        answers += batch.result()
    return answers


def in_batches(
    model: LoadedModel,
    weights: LoraWeights,
    prompts: Sequence[list[int]],
    sampling: SamplingParams,
    grammars: Sequence[Grammar | None] = (),
    may_round: bool = False,
) -> Iterator["Batch"]:
    """Divide the prompts, in order, into batches that each fit the KV cache."""
    size = batch_rows(prompts, sampling, model.hardware.sampling_tokens)
    frozen = FrozenWeights(model, weights)
    for first in range(0, len(prompts), size):
        rows = slice(first, first + size)
        yield Batch(model, frozen, prompts[rows], offset_seed(sampling, first), grammars[rows], may_round)


class FrozenWeights:
    """A copy of an adapter's weights, in the form that the model's decoder takes. Later updates leave it as it is."""

    @torch.no_grad()
    def __init__(self, model: LoadedModel, weights: LoraWeights) -> None:
        network = network_for(model)
        self.applying: Applying | None = None  # for the padded decoder
        self.adapter: Any = None  # for the fused decoder
        if isinstance(network, GeneralNetwork) and not network.shares_prefixes:
            self.applying = network.applying(weights)
        else:
            self.adapter = network.adapter(weights)


class Batch:
    """Answers that are being sampled together from one adapter. It holds no KV cache until its first step.

    `grammars` is empty, or has what each answer is held to. `may_round` allows products in bfloat16 where they are
    faster, and the loss must then correct for the mismatch. Greedy answers are never rounded: they stand for what
    serving would give. `row_params` is empty, or has each answer's own limit and seed.
    """

    def __init__(
        self,
        model: LoadedModel,
        weights: FrozenWeights,
        prompts: Sequence[list[int]],
        sampling: SamplingParams,
        grammars: Sequence[Grammar | None],
        may_round: bool,
        row_params: Sequence[RowParams] = (),
    ) -> None:
        self._model = model
        self._weights = weights
        self._prompts = prompts
        self._is_mixed = any(each.seed is not None for each in row_params)  # its rows may be of many requests
        self._rounds = may_round and sampling.temperature >= GREEDY_BELOW
        self._answers: list[list[Token]] = [[] for _ in prompts]
        self._ended: list[int] = []  # the rows that have ended since `pop_ended`
        self._error: Exception | None = None
        grammar_states = GrammarStates(grammars) if any(grammars) else None
        self._token_sampler = TokenSampler(len(prompts), sampling, model.end_ids, grammar_states, row_params)
        self._start_decoder()

    @property
    def rows(self) -> int:
        """How many answers are unfinished."""
        return 0 if self._error else len(self._token_sampler.rows)

    @property
    def is_done(self) -> bool:
        return not self.rows

    def result(self) -> list[list[Token]]:
        """Return the answers, or raise the error that ended this batch."""
        if self._error:
            traceback.clear_frames(self._error.__traceback__)  # they hold the failed step's tensors
            raise self._error
        return self._answers

    def pop_ended(self) -> list[tuple[int, list[Token]]]:
        """Return the rows that have ended since the last call, with their answers. Raise as `result` does."""
        answers = self.result()
        ended = [(row, answers[row]) for row in self._ended]
        self._ended.clear()
        return ended

    def drop_cache(self) -> None:
        """Free the KV cache. The next steps prefill each unfinished answer so far as a prompt, and then go on."""
        self.decoder.close()
        if not self.is_done:
            self._start_decoder()

    def can_join(self, other: "Batch") -> bool:
        """Return whether the two batches' decoding steps can be one pass."""
        network = network_for(self._model)
        if isinstance(network, FusedNetwork):
            return self._rounds == other._rounds or not network.can_round
        return network.shares_prefixes and self._weights is other._weights

    def _start_decoder(self) -> None:
        rows = self._token_sampler.rows
        self._decoder_rows = {row: place for place, row in enumerate(rows)}
        prompts = [self._prompts[row] + [token.id for token in self._answers[row]] for row in rows]
        max_tokens = max(self._token_sampler.max_tokens[row] for row in rows) - len(self._answers[rows[0]])
        model = self._model
        self.decoder: FusedDecoder | PaddedDecoder
        if self._weights.applying:
            self.decoder = PaddedDecoder(model, prompts, max_tokens, self._weights.applying)
            return
        # Attention runs on empty slots too, so a few equal prompts among many others must not give each cache more.
        most_slots = len(prompts) // len(set(map(tuple, prompts))) if self._is_mixed else len(prompts)
        self.decoder = FusedDecoder(
            model.hardware, network_for(model), self._weights.adapter, prompts, max_tokens, self._rounds, most_slots
        )

    def _latest_tokens(self) -> list[Token]:
        """Return each unfinished row's last token, with its row as the decoder numbers it."""
        return [replace(self._answers[row][-1], row=self._decoder_rows[row]) for row in self._token_sampler.rows]

    def _choose(self, logits_RV: torch.Tensor) -> None:
        for token in self._token_sampler.choose(logits_RV):
            self._answers[token.row].append(token)
            if token.finish_reason:
                self._ended.append(token.row)

    @contextmanager
    def _failing_alone(self) -> Iterator[None]:
        """Keep an error for `result`. The step may be running on another adapter's thread."""
        try:
            yield
        except Exception as error:
            self._error = error


@torch.inference_mode()
def advance(batches: Sequence[Batch]) -> None:
    """Take each batch one step on: a pass over some of its prompts, or a token for each of its unfinished rows.

    The batches must be able to join each other. An error ends only the batches of the adapter that it belongs to.
    """
    steps: dict[Batch, Step] = {}
    for batch in batches:
        with batch._failing_alone():
            if batch.decoder.prefills_left:
                if (logits_RV := batch.decoder.prefill()) is not None:
                    batch._choose(logits_RV)
            elif isinstance(batch.decoder, PaddedDecoder):
                batch._choose(batch.decoder.extend(batch._latest_tokens()))
            else:
                steps[batch] = batch.decoder.next_step(batch._latest_tokens())
    joined: dict[Batch, torch.Tensor] = {}
    if len(steps) > 1:
        try:
            joined = dict(zip(steps, run_steps(list(steps.values())), strict=True))
        except Exception as error:
            if len({batch._weights for batch in steps}) == 1:
                for batch in steps:
                    batch._error = error
                return
            # Each step is now run again by itself, which shows whose error it is.
    for batch, step in steps.items():
        with batch._failing_alone():
            batch._choose(joined[batch] if joined else run_steps([step])[0])
