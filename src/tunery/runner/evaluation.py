"""An evaluation: each model answers each row through the control plane, and the graders score the answers."""

from collections.abc import Sequence
from contextlib import ExitStack

from tunery.datasets.rows import Row
from tunery.engine.attempt import Attempt
from tunery.environments.hosts import Environment, open_environment
from tunery.environments.players import ask_model
from tunery.graders.scorers import open_scorer
from tunery.graders.types import Answer, Host, Reply, Scorer
from tunery.runner.inputs import fetch_rows, grading_host
from tunery.schemas.attempts import EvaluationSpec
from tunery.schemas.base import InvalidInputError
from tunery.schemas.calls import CallReply, ModelCall
from tunery.schemas.evaluations import MAX_ROWS, AnswersReport, Contestant, EvaluationSettings, Outcome
from tunery.schemas.graders import JudgeSampling
from tunery.schemas.messages import Message

Answered = tuple[CallReply, Answer]


def evaluate(attempt: Attempt, spec: EvaluationSpec) -> None:
    settings = spec.settings
    if len(rows := fetch_rows(attempt, "file", spec.file, settings.graders)) > MAX_ROWS:
        raise InvalidInputError(f"file has {len(rows):,} rows, and an evaluation takes at most {MAX_ROWS:,}.", "file")
    host = grading_host(
        attempt,
        settings.graders,
        settings.grader_timeout_seconds,
        spec.allow_unconfined_graders,
        [settings.environment],
    )
    with ExitStack() as stack:
        scorers = [stack.enter_context(open_scorer(grader, host)) for grader in settings.graders]
        environment = stack.enter_context(open_environment(settings.environment, host, settings.graders))
        for model in settings.models:
            if not model.endpoint:  # so that a cold start is not counted as latency
                attempt.call(_call(model, [Message(role="user", content="Hello")], 1))
        size = max(8, settings.concurrency)
        for first in range(spec.rows_done, len(rows), size):
            some = [rows[at] for at in range(first, min(first + size, len(rows)))]
            # One model at a time, so that they do not slow each other.
            said = [_ask(host, environment, settings, model, some, not first) for model in settings.models]
            graded = _grade(settings, scorers, some, list(zip(*said, strict=True)))
            for number, (row, outcomes) in enumerate(zip(some, graded, strict=True), start=first + 1):
                report = AnswersReport(
                    number=number, total=len(rows), line=row.line, prompt=row.prompt, outcomes=outcomes
                )
                attempt.post("answers", report)


def _call(model: Contestant, messages: list[Message], tokens: int) -> ModelCall:
    if model.system:
        own = [message.content for message in messages if message.role == "system"]
        messages = [
            Message(role="system", content="\n\n".join([model.system, *own])),
            *(m for m in messages if m.role != "system"),
        ]
    sampling = JudgeSampling(
        temperature=model.temperature, reasoning_effort=model.reasoning_effort, max_completions_tokens=tokens
    )
    return ModelCall(model=model.model, endpoint=model.endpoint, messages=messages, sampling=sampling)


def _ask(
    host: Host,
    environment: Environment | None,
    settings: EvaluationSettings,
    model: Contestant,
    rows: Sequence[Row],
    must_answer: bool,
) -> list[Answered]:
    tokens = model.max_completion_tokens or settings.max_completion_tokens
    openings = [(_call(model, row.messages, tokens), row.item) for row in rows]
    said = ask_model(host, environment, openings, settings.concurrency)
    if must_answer and all(each.error for each, _ in said):
        raise InvalidInputError(f"None of the first {len(rows)} row(s) got an answer: {said[0][0].error}", "models")
    return said


def _grade(
    settings: EvaluationSettings, scorers: Sequence[Scorer], rows: Sequence[Row], said: Sequence[Sequence[Answered]]
) -> list[list[Outcome]]:
    """By row, then by model. A row's answers form one group, which is what a judge that ranks compares."""
    tasks = [
        (
            [answer for each, answer in replies if not each.error] or [Answer("")],
            row.item,
        )
        for row, replies in zip(rows, said, strict=True)
    ]
    graded = []
    for replies, *by_grader in zip(said, *(scorer.replies(tasks) for scorer in scorers), strict=True):
        by_answer = zip(*by_grader, strict=True)
        graded.append(
            [
                Outcome(error=each.error) if each.error else _outcome(settings, each, answer, next(by_answer))
                for each, answer in replies
            ]
        )
    return graded


def _outcome(settings: EvaluationSettings, said: CallReply, answer: Answer, replies: Sequence[Reply]) -> Outcome:
    score, *rails = (reply.score(settings.grader_error_score) for reply in replies)
    return Outcome(
        **said.model_dump(include={"seconds", "input_tokens", "output_tokens"}),
        answer=answer.text,
        turns=answer.turns,
        finish_reason=answer.finish_reason,
        score=score,
        parts=replies[0].parts,
        guard_rails=dict(zip(settings.guard_rails, rails, strict=True)),
        error=next((reply.error for reply in replies if reply.error), None),
    )
