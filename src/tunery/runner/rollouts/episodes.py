"""Samples episodes from the model being trained.

An episode is a conversation in which the model calls an environment's tools and reads their results, turn by turn. The
model's own tokens are kept as they were sampled, since encoding their text again could give other tokens.
"""

import json
import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from tunery.answers.layout import Layout
from tunery.answers.reader import AnswerReader, Parts
from tunery.datasets.rows import Row
from tunery.engine.tokens import SamplingParams, Token
from tunery.environments.episodes import Episode, ModelTurn
from tunery.environments.player import Player
from tunery.environments.types import Environment
from tunery.families.templates import format_of
from tunery.graders.types import Answer
from tunery.runner.rollouts.sampler import PoolSampler, Sample, TextModel, TurnPrompt
from tunery.runner.rollouts.turn_batches import TurnBatcher
from tunery.schemas.base import InvalidInputError
from tunery.schemas.messages import ChatMessage

_PLACEHOLDER = "the_turn_that_was_sampled"


@dataclass(eq=False, kw_only=True)
class _SampledEpisode(Episode):
    """An episode with its tokens. The fields that `Sample` also has mean the same."""

    prompt: Sequence[ChatMessage]
    sampling: SamplingParams
    step: int
    place: int  # among the episodes that were started with it
    prompt_ids: list[int]
    context: list[int]  # the whole sequence so far: the next turn's prompt
    tokens: list[Token] = field(default_factory=list)
    tool_results: dict[int, list[int]] = field(default_factory=dict)
    versions: list[int] = field(default_factory=list)  # one for each turn

    def turn_prompt(self) -> TurnPrompt:
        """Return what the next turn is sampled from. Nothing in it depends on other episodes, or on timing."""
        key = f"{self.sampling.seed}/episode/{self.place}/turn/{len(self.versions)}"
        seed = random.Random(None if self.sampling.seed is None else key).getrandbits(62)
        return TurnPrompt(self.context, self.sampling.max_tokens - len(self.tokens), seed)


class EpisodeSampler:
    """Plays a job's episodes in one environment, with the pool sampling the model's turns.

    `on_progress` is called on the episodes' own threads. Close the sampler before its environment.
    """

    def __init__(
        self,
        model: TextModel,
        sampler: PoolSampler,
        thinking: bool,
        environment: Environment,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.model = model
        self.thinking = thinking
        self.environment = environment
        environment.adds_workers = True
        self._player = Player(environment, on_progress)
        self._batcher = TurnBatcher(sampler)

    def start(
        self, rows: Sequence[Row], count: int, sampling: SamplingParams, step: int = 0
    ) -> list[Future[tuple[Sample, Answer]]]:
        """Start playing `count` episodes for each row. A row's episodes all start from the same state.

        `sampling.max_tokens` is for all of an episode's turns together.
        """
        futures: list[Future[tuple[Sample, Answer]]] = []
        for index, row in enumerate(rows):
            item = row.item
            prompt = row.messages
            ids = self.model.tokenizer.render(prompt, self.thinking, self.environment.tools)
            seed = 0 if sampling.seed is None else (sampling.seed + index) % 2**32
            for place in range(index * count, (index + 1) * count):
                episode = _SampledEpisode(
                    item, seed, prompt=prompt, sampling=sampling, step=step, place=place, prompt_ids=ids, context=ids
                )
                futures.append(self._player.start(episode, self._sample_turn, _sample_and_answer, step))
        return futures

    def close(self) -> None:
        """Give up the episodes that have not ended. Their futures raise CancelledError."""
        self._batcher.close()
        self._player.close()

    def _sample_turn(self, episode: _SampledEpisode) -> ModelTurn | None:
        """Sample the episode's next turn, or return None if it has no room for another."""
        if episode.turns and not episode.tokens:
            self._add_observation(episode)
        if episode.tokens and not self._add_tool_results(episode):
            return None
        sample = self._batcher.sample(episode.turn_prompt(), episode.sampling.temperature, episode.step)
        episode.versions.append(sample.version)
        return self._add_turn(episode, sample.tokens)

    def _add_observation(self, episode: _SampledEpisode) -> None:
        """Put the observation that the reset gave into the prompt. If it does not fit, leave the episode out."""
        ids = self.model.tokenizer.render(episode.conversation(episode.prompt), self.thinking, self.environment.tools)
        context_length = self.model.entry.context_length
        if len(ids) + episode.sampling.max_tokens > context_length:
            episode.fail(
                f"With the first observation the prompt has {len(ids):,} tokens, which with max_completion_tokens "
                f"exceed the model's context of {context_length:,}. Name fewer observation_fields.",
                left_out=True,
            )
        else:
            episode.prompt_ids = ids
            episode.context = ids

    def _add_tool_results(self, episode: _SampledEpisode) -> bool:
        """Add the latest tool results to the context. Return False instead if they and another turn would not fit."""
        limit = episode.sampling.max_tokens
        ids = _tool_result_ids(self.model, episode.turns, self.thinking, self.environment.tools)
        if len(episode.tokens) >= limit or len(episode.context) + len(ids) + limit > self.model.entry.context_length:
            return False
        episode.tool_results[len(episode.tokens)] = ids
        episode.context = episode.context + ids
        return True

    def _add_turn(self, episode: _SampledEpisode, tokens: list[Token]) -> ModelTurn:
        """Add a sampled turn to the episode, and parse its text and tool calls."""
        episode.tokens += tokens
        episode.context = episode.context + [token.id for token in tokens]
        after_results = (episode.turns[-1]["role"] if episode.turns else episode.prompt[-1].role) == "tool"
        layout = Layout.of(self.model.entry, self.thinking, self.environment.tools, after_results)
        parts = read_turn(self.model, layout, tokens)
        return ModelTurn(parts.content, parts.calls, parts.reasoning, cut_off=tokens[-1].finish_reason != "stop")


def read_turn(model: TextModel, layout: Layout, tokens: Sequence[Token]) -> Parts:
    """Parse one sampled turn, from the same text that an engine would send the gateway. That has no end token."""
    token_ids = [token.id for token in tokens if token.finish_reason != "stop"]
    text = model.tokenizer.decode(token_ids, skip_special_tokens=not layout.needs_special_tokens)
    return AnswerReader(layout).read(text, last=True)


def _tool_result_ids(
    model: TextModel, turns: Sequence[dict[str, Any]], thinking: bool, tools: list[dict[str, Any]]
) -> list[int]:
    """Return the tokens that the chat template writes between the model's latest turn and its next: the tool results.

    They are cut out of a short conversation, in which the turn's calls have a placeholder for their arguments. If the
    model's text was the action, the placeholder is that text, and the result is a user's message.
    """
    latest = max(index for index, turn in enumerate(turns) if turn["role"] == "assistant")
    results = turns[latest + 1 :]
    # Some templates name the function in its result. A malformed call, and so any name that is not a tool's, has none.
    tool_names = {tool["function"]["name"] for tool in tools}
    names = {call["id"]: call["function"]["name"] for call in turns[latest].get("tool_calls", [])}
    calls = []
    for result in [result for result in results if result["role"] == "tool"]:
        name = names.get(result["tool_call_id"])
        function = {"name": name if name in tool_names else "unknown", "arguments": json.dumps({_PLACEHOLDER: 0})}
        calls.append({"id": result["tool_call_id"], "function": function})
    said = {"tool_calls": calls} if calls else {"content": _PLACEHOLDER}
    stand_in = [{"role": "user", "content": "?"}, {"role": "assistant", **said}]
    tokenizer = model.tokenizer
    text = tokenizer.render_text(
        [ChatMessage.model_validate(turn) for turn in [*stand_in, *results]],
        thinking,
        tools,
        add_generation_prompt=True,
    )
    ids = tokenizer.encode(text.partition(_PLACEHOLDER)[2], add_special_tokens=False)
    end_ids = model.end_ids | tokenizer.special_ids_except(format_of(model.entry).special_tokens)
    for end, token_id in enumerate(ids, 1):
        if token_id in end_ids:
            return ids[end:]
    raise InvalidInputError("The chat template ends a tool call's turn with no end token.", "model")


def _sample_and_answer(episode: _SampledEpisode) -> tuple[Sample, Answer]:
    """Return an ended episode for the learner and for the grader. If any limit ended it, it counts as truncated."""
    tokens = episode.tokens
    answer = episode.answer([token.id for token in tokens])
    if answer.finish_reason == "length":
        tokens = [*tokens[:-1], replace(tokens[-1], finish_reason="length")]
    return Sample(episode.prompt_ids, tokens, answer.text, episode.tool_results, version=min(episode.versions)), answer
