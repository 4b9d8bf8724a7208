"""Samples episodes from the model being trained. Its own tokens are kept as they came, and never encoded again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tunery.answers import AnswerReader, Layout
from tunery.datasets.rows import Row
from tunery.engine.model import LoadedModel
from tunery.engine.sampling import Sampling, Token
from tunery.engine.text import Tokenizer
from tunery.environments.episodes import Episode, Said, play
from tunery.environments.hosts import Environment
from tunery.graders.types import Answer
from tunery.runner.rollouts.sampler import Sample, Sampler
from tunery.schemas.base import InvalidInputError
from tunery.schemas.messages import ChatMessage

_MARK = "the-turn-that-was-sampled"


@dataclass(eq=False)
class _Sampled(Episode):
    prompt_ids: list[int] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    results: dict[int, list[int]] = field(default_factory=dict)
    context: list[int] = field(default_factory=list)  # all of these, in order


@dataclass(frozen=True)
class Player:
    """`sampling.max_tokens` is for all of an episode's turns together."""

    model: LoadedModel
    sampler: Sampler
    thinking: bool
    environment: Environment
    sampling: Sampling
    on_progress: Callable[[], None]

    def episodes(self, rows: Sequence[Row], count: int) -> list[tuple[Sample, Answer]]:
        """`count` for each row, which start from one state."""
        episodes = []
        for place, row in enumerate(rows):
            ids = self.model.tokenizer.render(row.messages, self.thinking, self.environment.tools)
            seed = 0 if self.sampling.seed is None else (self.sampling.seed + place) % 2**32
            episodes += [_Sampled(row.item, seed, prompt_ids=ids, context=list(ids)) for _ in range(count)]
        play(self.environment, episodes, self._speak, self.on_progress)
        return list(map(_ended, episodes))

    def _speak(self, going: Sequence[_Sampled]) -> list[Said | None]:
        limit, said = self.sampling.max_tokens, dict[_Sampled, Said]()
        if speaking := [episode for episode in going if not episode.tokens or self._read_results(episode)]:
            seed, turn = self.sampling.seed, len(speaking[0].results)
            sampling = replace(
                self.sampling,
                max_tokens=limit - min(len(episode.tokens) for episode in speaking),
                seed=None if seed is None else seed + turn * 2**32,
            )
            samples = self.sampler([episode.context for episode in speaking], sampling, self.on_progress)
            for episode, sample in zip(speaking, list(samples), strict=True):
                said[episode] = self._keep(episode, sample.tokens[: limit - len(episode.tokens)])
        return list(map(said.get, going))

    def _read_results(self, episode: _Sampled) -> bool:
        """Whether there is room for them, and for another turn."""
        model, limit = self.model, self.sampling.max_tokens
        ids = result_ids(model.tokenizer, episode.turns, self.thinking, self.environment.tools)
        if len(episode.tokens) >= limit or len(episode.context) + len(ids) + limit > model.entry.context_length:
            return False
        episode.results[len(episode.tokens)], episode.context = ids, episode.context + ids
        return True

    def _keep(self, episode: _Sampled, tokens: list[Token]) -> Said:
        episode.tokens, episode.context = episode.tokens + tokens, episode.context + [token.id for token in tokens]
        layout = Layout.of(self.model.entry, self.thinking, tools=True)
        parts = AnswerReader(layout).read(Sample.of(self.model, [], tokens).text, last=True)
        return Said(parts.content, parts.calls, parts.reasoning, cut_off=tokens[-1].finish_reason != "stop")


def result_ids(
    tokenizer: Tokenizer, turns: Sequence[dict[str, Any]], thinking: bool, tools: list[dict[str, Any]]
) -> list[int]:
    """What the template writes between the end of the model's latest turn and the start of its next.

    It is cut from a conversation in which a stand-in takes that turn's place.
    """
    latest = max(at for at, turn in enumerate(turns) if turn["role"] == "assistant")
    results, function = turns[latest + 1 :], {"name": tools[0]["function"]["name"], "arguments": "{}"}
    calls = [{"id": result["tool_call_id"], "function": function} for result in results]
    stand_in = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK, "tool_calls": calls}]
    text = tokenizer.write([ChatMessage.model_validate(turn) for turn in [*stand_in, *results]], thinking, tools, True)
    ids = tokenizer.encode(text.partition(_MARK)[2], add_special_tokens=False)
    if not (end := next((at for at, token_id in enumerate(ids, 1) if token_id in tokenizer.special_ids), None)):
        raise InvalidInputError("The chat template ends a tool call's turn with no end token.", "model")
    return ids[end:]


def _ended(episode: _Sampled) -> tuple[Sample, Answer]:
    """Whatever limit ended it, it counts as cut off."""
    answer, tokens = episode.answer([token.id for token in episode.tokens]), episode.tokens
    if answer.finish_reason == "length":
        tokens = [*tokens[:-1], replace(tokens[-1], finish_reason="length")]
    return Sample(episode.prompt_ids, tokens, answer.text, episode.results), answer
