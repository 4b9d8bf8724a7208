"""Constrained decoding: keeps an answer within a JSON schema. It uses llguidance, as Tunery tells vLLM to do.

Tensor names end in their axes: R rows, V vocabulary, W words of 32 bits.
"""

import time
from collections.abc import Sequence
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from tunery.engine.model import LoadedModel
from tunery.schemas.base import InvalidInputError

# Masks are computed between the passes that all answers share. On average a mask may take this much processor time, or
# more in proportion for a larger vocabulary. A generation may run over that by the allowance.
MAX_SECONDS_A_MASK = 0.005
USUAL_VOCABULARY = 50_000
ALLOWANCE_SECONDS = 0.25


class Grammar:
    """Tracks how far each row of one generation has got through the schema."""

    def __init__(self, matcher: LLMatcher, rows: int, seconds_a_mask: float) -> None:
        self._matchers = [matcher.deep_copy() for _ in range(rows)]
        self._seconds_a_mask = seconds_a_mask
        self._seconds_left = ALLOWANCE_SECONDS

    def allowed(self, rows: Sequence[int], like_RV: torch.Tensor) -> torch.Tensor:
        """Return a mask of the tokens that may come next in each row, with the shape and device of `like_RV`."""
        masks = bytearray().join(self._mask(self._matchers[row]) for row in rows)
        words_RW = torch.frombuffer(masks, dtype=torch.int32).view(len(rows), -1).to(like_RV.device)
        bits = (words_RW[..., None] >> torch.arange(32, dtype=torch.int32, device=like_RV.device)) & 1
        return bits.flatten(1)[:, : like_RV.shape[1]].bool()

    def advance(self, row: int, token_id: int) -> None:
        self._matchers[row].consume_token(token_id)

    def _mask(self, matcher: LLMatcher) -> bytes:
        began = time.thread_time()
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise _grammar_error(matcher.get_error())
        spent = time.thread_time() - began
        self._seconds_left = min(ALLOWANCE_SECONDS, self._seconds_left + self._seconds_a_mask - spent)
        if self._seconds_left < 0:
            raise _grammar_error("it takes too long for each token. Use simpler patterns, or fewer alternatives")
        return mask


class GrammarCompiler:
    """Compiles JSON schemas into grammars over one model's vocabulary. Any thread may call it."""

    def __init__(self, model: LoadedModel) -> None:
        hf_tokenizer = model.tokenizer.hf_tokenizer
        size = max(model.network.config.get_text_config().vocab_size, len(hf_tokenizer))
        self._tokenizer: LLTokenizer = from_tokenizer(
            hf_tokenizer, size, hf_tokenizer.eos_token_id or min(model.end_ids)
        )

    def compile(self, schema: dict[str, Any], rows: int) -> Grammar:
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_json_schema(schema), log_level=0)
        if matcher.is_error():
            raise _grammar_error(matcher.get_error())
        return Grammar(matcher, rows, MAX_SECONDS_A_MASK * max(1, self._tokenizer.vocab_size / USUAL_VOCABULARY))


def _grammar_error(error: str) -> InvalidInputError:
    """Word the error as vLLM does, so that the gateway recognises it from either engine."""
    first_line = error.partition("\n")[0]
    return InvalidInputError(f"Grammar error: {first_line:.500}")
