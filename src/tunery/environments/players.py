"""Episodes outside training: played by a model through the control plane, or from a script."""

import json
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from tunery.datasets.rows import Row
from tunery.environments.episodes import Episode, Said, play
from tunery.environments.hosts import Environment
from tunery.graders.types import Answer, Host
from tunery.schemas.base import InvalidInputError
from tunery.schemas.calls import CallReply, ModelCall
from tunery.schemas.environments import MAX_CALLS_IN_A_TURN, ScriptedCall
from tunery.schemas.graders import JudgeSampling
from tunery.schemas.messages import ChatMessage
from tunery.schemas.tools import FunctionCall


@dataclass(eq=False)
class _Asked(Episode):
    opening: ModelCall = field(kw_only=True)
    total: CallReply = field(default_factory=CallReply)


def ask_model(
    host: Host,
    environment: Environment | None,
    openings: Sequence[tuple[ModelCall, dict[str, Any]]],
    at_once: int,
    on_progress: Callable[[], None] = lambda: None,
) -> list[tuple[CallReply, Answer]]:
    """Each call's answer, which in an environment is an episode from the row beside it.

    The reply has the tokens and seconds of all its turns. The call's limit on tokens is for them all too.
    """
    with ThreadPoolExecutor(at_once) as pool:
        if not environment:
            replies = list(pool.map(host.call, [call for call, _ in openings]))
            return [(said, Answer(said.text, said.finish_reason, said.reasoning)) for said in replies]
        episodes = [
            _Asked(item, opening=call.model_copy(update={"tools": environment.tools})) for call, item in openings
        ]
        play(environment, episodes, lambda going: list(pool.map(lambda each: _next(host, each), going)), on_progress)
    return [(each.total, each.answer()) for each in episodes]


def model_answers(
    host: Host, environment: Environment | None, model: str, row: Row, samplings: Sequence[JudgeSampling]
) -> list[Answer]:
    """A model that is served here answers one row, once with each of `samplings`."""
    calls = [ModelCall(model=model, endpoint=None, messages=row.messages, sampling=each) for each in samplings]
    said = ask_model(host, environment, [(call, row.item) for call in calls], len(calls))
    if error := next((reply.error for reply, _ in said if reply.error), None):
        raise InvalidInputError(f"model: {error}", "model")
    return [answer for _, answer in said]


def follow_script(environment: Environment, item: dict[str, Any], calls: Sequence[ScriptedCall], answer: str) -> Answer:
    written = [FunctionCall(name=call.name, arguments=json.dumps(call.arguments, ensure_ascii=False)) for call in calls]
    # One call a turn, or as many as leave a turn for the answer.
    size = min(MAX_CALLS_IN_A_TURN, math.ceil(len(written) / max(1, environment.limits.max_turns - 1))) or 1
    turns = iter([*(Said(calls=written[at : at + size]) for at in range(0, len(written), size)), Said(answer)])
    play(environment, [episode := Episode(item)], lambda _: [next(turns, None)])
    return episode.answer()


def _next(host: Host, episode: _Asked) -> Said | None:
    opening, total = episode.opening, episode.total
    if (left := (opening.sampling.max_completions_tokens or 0) - total.output_tokens) <= 0:
        return None
    messages = [*opening.messages, *map(ChatMessage.model_validate, episode.turns)]
    sampling = opening.sampling.model_copy(update={"max_completions_tokens": left})
    said = host.call(opening.model_copy(update={"messages": messages, "sampling": sampling}))
    for name in ("seconds", "input_tokens", "output_tokens"):
        setattr(total, name, getattr(total, name) + getattr(said, name))
    if said.error:
        # A later turn that is refused has outgrown the context.
        total.error = None if episode.turns and said.error_kind == "model_grader_refusal_error" else said.error
        return None
    return Said(said.text, said.calls, said.reasoning, said.finish_reason == "length")
