"""Supplies the model's turns in episodes outside training: from a model that the server calls, or from a script.

Evaluations, audits and trial runs use this module. Training samples its own turns, in `runner.rollouts.episodes`.
"""

import json
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tunery.datasets.rows import Row
from tunery.environments.episodes import Episode, ModelTurn, play
from tunery.environments.player import Player
from tunery.environments.types import Environment
from tunery.graders.types import Answer, Host
from tunery.graders.variables import as_text
from tunery.schemas.base import InvalidInputError
from tunery.schemas.calls import CallReply, ModelCall
from tunery.schemas.environments import MAX_CALLS_IN_A_TURN, ScriptedCall
from tunery.schemas.graders import JudgeSampling
from tunery.schemas.messages import AnswerMessage, ChatMessage
from tunery.schemas.tool_calls import numbered_calls
from tunery.schemas.tools import FunctionCall


@dataclass(eq=False)
class _ModelEpisode(Episode):
    first_call: ModelCall = field(kw_only=True)
    total: CallReply = field(default_factory=CallReply)  # the tokens and seconds of all its turns, and any error


def ask_model(
    host: Host,
    environment: Environment | None,
    requests: Sequence[tuple[ModelCall, dict[str, Any]]],
    at_once: int,
    on_progress: Callable[[], None] = lambda: None,
) -> list[tuple[CallReply, Answer]]:
    """Get the model's answer to each request, which is a call and its dataset row, with `at_once` calls in parallel.

    With an environment, each answer is a whole episode. Its `CallReply` then adds up the tokens and seconds of all its
    turns, and the call's limit on tokens applies to all the turns together.
    """
    requests = [(call.model_copy(update={"with_tokens": not call.endpoint}), item) for call, item in requests]
    if not environment:
        with ThreadPoolExecutor(at_once) as pool:
            return [(reply, _answer(reply)) for reply in pool.map(host.call, [call for call, _ in requests])]
    episodes = [
        _ModelEpisode(item, first_call=call.model_copy(update={"tools": environment.tools})) for call, item in requests
    ]
    next_turn = partial(_next_turn, host, threading.Semaphore(at_once))
    with closing(Player(environment, on_progress)) as player:
        futures = [player.start(episode, next_turn, _total_and_answer) for episode in episodes]
        return [future.result() for future in futures]


def model_answers(
    host: Host, environment: Environment | None, model: str, row: Row, samplings: Sequence[JudgeSampling]
) -> list[Answer]:
    """Have a model that Tunery serves answer one row, once with each of `samplings`. A failed call is an error."""
    opening = row.opening
    tools = opening.template_tools or []
    calls = [
        ModelCall(model=model, endpoint=None, messages=opening.messages, tools=tools, sampling=sampling)
        for sampling in samplings
    ]
    results = ask_model(host, environment, [(call, row.item) for call in calls], len(calls))
    for reply, _ in results:
        if reply.error:
            raise InvalidInputError(f"model: {reply.error}", "model")
    return [answer for _, answer in results]


def follow_script(
    environment: Environment,
    item: dict[str, Any],
    calls: Sequence[ScriptedCall],
    answer: str | Answer,
    host: Host | None = None,
) -> Answer:
    """Play an episode with no model: make the given tool calls, and then give `answer` as the last turn.

    If `answer` is a recorded episode, the model's turns in it are played instead. If it was typed, `host` reads it.
    """
    answer = Answer(answer) if isinstance(answer, str) else answer
    if host and host.read_typed:
        # The last turn's tokens would not be the whole episode's, so those stay unknown.
        answer = replace(host.read_typed(answer, {}), token_ids=answer.token_ids)
    turns = iter(_recorded_turns(answer) if answer.turns else _scripted_turns(environment, calls, answer))
    episode = Episode(item)
    play(environment, episode, lambda _: next(turns, None))
    return replace(episode.answer(answer.token_ids), trainer_state=answer.trainer_state, warnings=answer.warnings)


def require_known_tools(environment: Environment | None, rows: Iterable[Row], param: str) -> Iterator[Row]:
    """Yield the rows, and raise InvalidInputError at the first that offers a tool which the environment lacks."""
    if not environment:
        yield from rows
        return
    known = {tool.function.name for tool in environment.description.tools}
    for row in rows:
        if unknown := [tool.function.name for tool in row.opening.tools or [] if tool.function.name not in known]:
            raise row.error(
                param,
                f"tools: the environment has no {', '.join(unknown):.200}, and only its tools can be run. Remove the "
                "row's tools, or leave out the environment to have only the model's next move graded.",
            )
        yield row


def require_playable(environment: Environment, row: Row, param: str) -> None:
    """Play an empty episode on the row. Raise InvalidInputError if the reset fails, or if a service is down."""
    failure = follow_script(environment, row.item, [], "").failure
    if failure and failure.error and failure.score() is None:
        raise row.error(param, failure.error)


def _answer(reply: CallReply) -> Answer:
    """Return a model's reply as a job would have read it, which ends with "stop" even if it has calls."""
    finish_reason = "stop" if reply.finish_reason == "tool_calls" else reply.finish_reason
    return Answer(
        reply.text,
        finish_reason,
        reply.reasoning,
        reply.token_ids,
        tool_calls=numbered_calls(reply.calls),
        raw_text=reply.raw_text,
    )


def _recorded_turns(answer: Answer) -> list[ModelTurn]:
    """Return the model's turns in an episode. One that a limit ended after a tool's result has no turn to cut off."""
    turns = []
    for number, message in enumerate(map(AnswerMessage.model_validate, answer.turns), start=1):
        if message.role == "assistant":
            calls = [call.function for call in message.tool_calls or []]
            cut_off = number == len(answer.turns) and answer.finish_reason == "length"
            turns.append(ModelTurn(message.content or "", calls, message.reasoning or "", cut_off))
    return turns


def _scripted_turns(environment: Environment, calls: Sequence[ScriptedCall], answer: Answer) -> list[ModelTurn]:
    tool_calls = [
        FunctionCall(name=call.name, arguments=json.dumps(call.arguments, ensure_ascii=False)) for call in calls
    ]
    # Each turn makes one call, or more if that is needed to leave a turn for the answer.
    per_turn = min(MAX_CALLS_IN_A_TURN, math.ceil(len(calls) / max(1, environment.limits.max_turns - 1))) or 1
    last = ModelTurn(answer.text, reasoning=answer.reasoning, cut_off=answer.finish_reason == "length")
    if field_name := environment.text_action:
        return [*(ModelTurn(as_text(call.arguments.get(field_name, ""))) for call in calls), last]
    return [*(ModelTurn(calls=tool_calls[at : at + per_turn]) for at in range(0, len(calls), per_turn)), last]


def _total_and_answer(episode: _ModelEpisode) -> tuple[CallReply, Answer]:
    return episode.total, episode.answer(episode.total.token_ids)


def _next_turn(host: Host, calls: threading.Semaphore, episode: _ModelEpisode) -> ModelTurn | None:
    """Ask the model for the episode's next turn. Return None if its tokens are used up or the call fails."""
    call = episode.first_call
    total = episode.total
    tokens_left = (call.sampling.max_completions_tokens or 0) - total.output_tokens
    if tokens_left <= 0:
        return None
    messages = episode.conversation([ChatMessage.model_validate(dict(message)) for message in call.messages])
    sampling = call.sampling.model_copy(update={"max_completions_tokens": tokens_left})
    with calls:
        reply = host.call(call.model_copy(update={"messages": messages, "sampling": sampling}))
    total.token_ids += reply.token_ids
    total.seconds += reply.seconds
    total.input_tokens += reply.input_tokens
    total.output_tokens += reply.output_tokens
    if reply.error:
        # If the server refuses the request after the first turn, the episode has outgrown the model's context. That
        # ends the episode without an error.
        outgrown = episode.model_turns and reply.error_kind == "model_grader_refusal_error"
        total.error = None if outgrown else reply.error
        return None
    return ModelTurn(reply.text, reply.calls, reply.reasoning, reply.finish_reason == "length")
