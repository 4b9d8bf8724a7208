"""Estimates a job that has not been created, by tokenising its files. It runs nothing unless asked to check."""

import random
from array import array
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from jinja2 import TemplateError

from tunery.accounts.callers import Caller
from tunery.answers.no_room import how_to_make_room
from tunery.catalog import capacity, chat_templates
from tunery.catalog import service as catalog
from tunery.catalog.model_tokenizer import ModelTokenizer
from tunery.catalog.ranks import require_rank
from tunery.core.errors import ApiError
from tunery.core.slow_work import paced
from tunery.datasets.holdout import Holdout, split_lengths
from tunery.datasets.rows import Row, read_rows
from tunery.families.templates import format_of, own_template, template_of
from tunery.grading.grader_runs import GraderRuns
from tunery.schemas.base import InvalidInputError
from tunery.schemas.estimates import Estimate, Lengths, Prompts, Shape
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.jobs import JobRequest
from tunery.schemas.messages import Turn
from tunery.serving.gateway.service import MAX_CHARACTERS_PER_TOKEN
from tunery.serving.models import resolve_for_caller
from tunery.trainer_jobs.estimates import service as estimates
from tunery.trainer_jobs.jobs import checks, stored_request, tasks
from tunery.trainer_jobs.jobs.creation import settle_hyperparameters
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.weights import model_size

SAMPLED_ROWS = 2000
_NEXT_TURN_TOKENS = 5  # about how many tokens a chat template adds at the end, to open the assistant's next turn


def estimate_job(runs: GraderRuns, caller: Caller, request: JobRequest, check: bool = False) -> Estimate:
    """Return the estimate for a request. Raises if a row is invalid, or if the job would be too long or too big.

    `check` also tries the job's graders, environments and schemas, and raises if one cannot work.
    """
    platform = runs.platform
    with platform.db.read() as session:
        target = resolve_for_caller(platform, session, caller, request.model)
        catalog.require_offered(session, target.base_model_id)
        files = tasks.files(session, caller.tenant_id, request)
    settings = settle_hyperparameters(request, target)
    require_rank(platform.settings, settings.lora_rank)
    pinned = tasks.pinned(platform, caller, request, checks.faults_of if check else nullcontext)
    job = JobRow(  # this row is never stored
        tenant_id=caller.tenant_id,
        base_model_id=target.base_model_id,
        hyperparameters=settings.model_dump(),
        **stored_request.columns(request, pinned),
    )
    tokenizer = ModelTokenizer(platform.settings, target.base)
    with runs.scratch.borrow() as scratch:
        holdout = Holdout(files, request.validation_share, supervised=not request.tasks)
        prompts = {}
        for name, (file, dataset) in files.items():
            rows = holdout.noting(name, read_rows(runs.scratch.download(file.blob_key, scratch / name), name, dataset))
            prompts[name] = _measure(paced(rows), name, tokenizer, settings, dataset.supervised)
    prompts = split_lengths(prompts, holdout.choose())
    shape = Shape.of(model_size(tokenizer.folder), prompts, [task.weight for task in request.tasks])
    if problem := settings.too_many_steps(shape.training.rows):
        raise ApiError(400, problem, "n_epochs")
    capacity.plan_job(
        platform.settings,
        target.base,
        settings,
        request.method.type,
        shape.longest_prompt,
        warm_start=bool(target.adapter),
    )
    if check:
        file_rows = {name: file for name, (file, _) in files.items()}
        checks.check_tasks(runs, caller, request.model, pinned, file_rows, settings.grader_timeout_seconds)
    with platform.db.read() as session:
        return estimates.before_start(platform.settings, session, job, shape)


def _measure(
    rows: Iterator[Row], name: str, tokenizer: ModelTokenizer, settings: Hyperparameters, supervised: bool
) -> Prompts:
    """Return the lengths of a file's prompts. Every row is counted, and a uniform random sample is tokenised."""
    entry = tokenizer.entry
    template = template_of(entry, tokenizer.folder) or own_template(tokenizer.folder)

    def tokens(turns: Sequence[Turn], tools: object = None) -> list[int]:
        format_of(entry).render_seconds(turns)  # this refuses a conversation that would take minutes to render
        text = chat_templates.render(
            template, [turn.for_template() for turn in turns], enable_thinking=settings.thinking, tools=tools
        )
        return tokenizer.encode(text[: MAX_CHARACTERS_PER_TOKEN * entry.context_length])

    def measure(row: Row) -> tuple[list[int], int]:
        """Return a row's tokens and, for a supervised job, roughly how many are trained on: all after the prompt."""
        if not supervised:
            opening = row.opening
            opening.require_tool_support(entry)
            return tokens(opening.messages, opening.template_tools), 0
        conversation = row.conversation
        conversation.require_tool_support(entry)
        whole = tokens(conversation.messages, conversation.template_tools)
        prompt = tokens(conversation.prompt_messages, conversation.template_tools)
        return whole, max(1, len(whole) - len(prompt) - _NEXT_TURN_TOKENS)

    max_tokens = entry.context_length + (_NEXT_TURN_TOKENS if supervised else -settings.max_completion_tokens)
    rng = random.Random(0)
    sample: list[tuple[Sequence[int], int]] = []
    count = 0
    for count, row in enumerate(rows, start=1):
        # This is reservoir sampling: once the sample is full, a new row may replace a random earlier one.
        index = count - 1 if count <= SAMPLED_ROWS else rng.randrange(count)
        if index >= SAMPLED_ROWS:
            continue
        try:
            token_ids, trained_tokens = measure(row)
        except InvalidInputError as error:
            raise row.error(name, error.message) from None
        except (TemplateError, TypeError) as error:
            raise row.error(name, f"messages: the model's chat template refuses them: {error}") from None
        if len(token_ids) > max_tokens:
            problem = f"exceed the model's context of {entry.context_length:,} tokens"
            if supervised:
                raise row.error(name, f"messages: they {problem}. Shorten them.")
            advice = how_to_make_room(len(token_ids), entry.context_length, "max_completion_tokens")
            raise row.error(name, f"messages: the prompt and max_completion_tokens {problem}. {advice}.")
        sample[index : index + 1] = [(array("i", token_ids), trained_tokens)]  # appends, or replaces
    lengths = Lengths()
    for measured in sample:
        lengths.add(*measured)
    return lengths.prompts(count)
