"""The evaluation workload: each model answers each row through the control plane, and the graders score the answers."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from pydantic_core import to_json

from tunery.datasets.rows import Row
from tunery.engine.attempt import Attempt
from tunery.environments.backends import open_environment
from tunery.environments.policies import ask_model, require_known_tools
from tunery.environments.types import Environment
from tunery.graders.refusals import refusals_in
from tunery.graders.scorers import open_scorer
from tunery.graders.types import Answer, Host, Reply, Scorer
from tunery.runner.inputs import fetch_rows, grading_host
from tunery.runner.scoring import WINDOW_PROMPTS, GraderFailedError
from tunery.schemas.attempts import EvaluationSpec
from tunery.schemas.base import InvalidInputError
from tunery.schemas.calls import CallReply, ModelCall
from tunery.schemas.evaluations import MAX_ROWS, AnswersReport, Contestant, EvaluationSettings, Outcome
from tunery.schemas.graders import JudgeSampling
from tunery.schemas.messages import ChatMessage
from tunery.schemas.tools import ResponseFormat

Answered = tuple[CallReply, Answer]
# A row is stored with its answers. One that is longer than this keeps only the start of its first fields.
MAX_ITEM_CHARACTERS = 20_000
MAX_FIELD_CHARACTERS = 1000
MAX_FIELDS = 40
# Episodes are played this many batches at a time, so that one with a slow tool seldom leaves the model idle.
BATCHES_OF_EPISODES = 4


def evaluate(attempt: Attempt, spec: EvaluationSpec) -> None:
    """Report each row's answers and scores, starting after the rows that an earlier attempt finished."""
    settings = spec.settings
    rows = fetch_rows(attempt, "file", spec.file, settings.graders)
    if len(rows) > MAX_ROWS:
        raise InvalidInputError(f"file has {len(rows):,} rows, and an evaluation takes at most {MAX_ROWS:,}.", "file")
    if settings.response_format:
        _require_no_tools(rows)
    host = grading_host(
        attempt,
        settings.graders,
        settings.grader_timeout_seconds,
        spec.allow_unconfined_graders,
        [settings.environment],
    )
    host.columns.update(rows.columns)
    with ExitStack() as stack:
        scorers = [stack.enter_context(open_scorer(grader, host)) for grader in settings.graders]
        environment = stack.enter_context(open_environment(settings.environment, host, settings.graders))
        for _ in require_known_tools(environment, rows, "file"):
            attempt.progress()
        if environment:
            environment.adds_workers = True
        for model in settings.models:
            if not model.endpoint:  # wake a model of ours first, so that its cold start is not counted as latency
                attempt.call(_model_call(model, [ChatMessage(role="user", content="Hello")], None, 1))
        never_graded = not spec.rows_done  # whether every answer so far is known to have an error
        first = spec.rows_done
        while first < len(rows):
            size = max(8, settings.concurrency) * (BATCHES_OF_EPISODES if environment and not never_graded else 1)
            batch = [rows[at] for at in range(first, min(first + size, len(rows)))]
            # The models are asked one at a time, so that they do not slow each other.
            by_model = [_ask(host, environment, settings, model, batch, first == 0) for model in settings.models]
            graded = _grade(settings, scorers, batch, list(zip(*by_model, strict=True)))
            for number, (row, outcomes) in enumerate(zip(batch, graded, strict=True), start=first + 1):
                report = AnswersReport(
                    number=number,
                    total=len(rows),
                    line=row.line,
                    prompt=row.prompt,
                    item=_item_to_store(row),
                    outcomes=outcomes,
                )
                attempt.post("answers", report)
            answered = [outcome for outcomes in graded for outcome in outcomes if outcome.finish_reason]
            never_graded = never_graded and all(outcome.error for outcome in answered)
            # The control plane judges a finished evaluation. Stopping sooner saves paying for the remaining answers.
            if never_graded and answered and WINDOW_PROMPTS <= first + size < len(rows):
                raise GraderFailedError(
                    f"A grader failed on every answer to the first {first + size} rows. Fix it, or have it return 0 "
                    f"for an answer that it cannot read. The latest failure:\n{answered[-1].error}"
                )
            first += size


def _item_to_store(row: Row) -> dict[str, Any]:
    if len(row.text) <= MAX_ITEM_CHARACTERS:
        return row.item
    return {name: _shortened(value) for name, value in list(row.item.items())[:MAX_FIELDS]}


def _shortened(value: object) -> object:
    text = value if isinstance(value, str) else to_json(value).decode()
    return value if len(text) <= MAX_FIELD_CHARACTERS else f"{text[:MAX_FIELD_CHARACTERS]}…"


def _require_no_tools(rows: Iterable[Row]) -> None:
    for row in rows:
        try:
            row.opening.require_no_tools()
        except InvalidInputError as error:
            raise row.error("file", error.message) from None


def _model_call(
    model: Contestant,
    messages: Sequence[ChatMessage],
    tools: list[dict[str, Any]] | None,
    tokens: int,
    response_format: ResponseFormat | None = None,
) -> ModelCall:
    """Build the request to a model. The model's own system prompt, if it has one, goes before the row's."""
    if model.system:
        row_system = [message.content or "" for message in messages if message.role == "system"]
        messages = [
            ChatMessage(role="system", content="\n\n".join([model.system, *row_system])),
            *(message for message in messages if message.role != "system"),
        ]
    sampling = JudgeSampling(
        temperature=model.temperature, reasoning_effort=model.reasoning_effort, max_completions_tokens=tokens
    )
    return ModelCall(
        model=model.model,
        endpoint=model.endpoint,
        messages=messages,
        tools=tools or [],
        response_format=response_format,
        sampling=sampling,
    )


def _ask(
    host: Host,
    environment: Environment | None,
    settings: EvaluationSettings,
    model: Contestant,
    rows: Sequence[Row],
    must_answer: bool,
) -> list[Answered]:
    """Have one model answer the rows. With `must_answer`, fail the evaluation if every call fails."""
    tokens = model.max_completion_tokens or settings.max_completion_tokens
    openings = [
        (_model_call(model, row.messages, row.tools, tokens, settings.response_format), row.item) for row in rows
    ]
    answered = ask_model(host, environment, openings, settings.concurrency)
    if must_answer and all(call.error for call, _ in answered):
        raise InvalidInputError(f"None of the first {len(rows)} row(s) got an answer: {answered[0][0].error}", "models")
    return answered


def _grade(
    settings: EvaluationSettings, scorers: Sequence[Scorer], rows: Sequence[Row], by_row: Sequence[Sequence[Answered]]
) -> list[list[Outcome]]:
    """Return the outcomes by row, then by model. A row's answers are one group, for a judge that ranks them."""
    # A row that no model answered gets one empty answer, whose score is not used.
    groups = [
        ([answer for call, answer in answered if not call.error] or [Answer("")], row.item)
        for row, answered in zip(rows, by_row, strict=True)
    ]
    graded = []
    for answered, *by_grader in zip(by_row, *(scorer.replies(groups) for scorer in scorers), strict=True):
        by_answer = zip(*by_grader, strict=True)
        graded.append(
            [
                Outcome(error=call.error) if call.error else _outcome(settings, call, answer, next(by_answer))
                for call, answer in answered
            ]
        )
    return graded


def _outcome(settings: EvaluationSettings, call: CallReply, answer: Answer, replies: Sequence[Reply]) -> Outcome:
    score, *guard_rail_scores = (reply.score(settings.grader_error_score) for reply in replies)
    sources = ["", *(f"In the guard rail {name}: " for name in settings.guard_rails)]
    errors = [source + reply.error for source, reply in zip(sources, replies, strict=True) if reply.error]
    reasons = [source + reply.reasoning for source, reply in zip(sources, replies, strict=True) if reply.reasoning]
    return Outcome(
        **call.model_dump(include={"seconds", "input_tokens", "output_tokens"}),
        answer=answer.text,
        tool_calls=answer.tool_calls,
        turns=answer.turns,
        finish_reason=answer.finish_reason,
        score=score,
        parts=replies[0].parts,
        guard_rails=dict(zip(settings.guard_rails, guard_rail_scores, strict=True)),
        judge_reasoning="\n".join(reasons),
        error=errors[0] if errors else None,
        warnings=list(dict.fromkeys(warning for reply in replies for warning in reply.warnings)),
        refusals=refusals_in(replies),
    )
