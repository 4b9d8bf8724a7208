"""Estimates a job that has not been created, from its files' real tokens. Nothing is run or billed."""

import random
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from jinja2 import TemplateError
from tokenizers import Tokenizer

from tunery.core import catalog
from tunery.core.callers import Caller
from tunery.core.errors import ApiError
from tunery.core.scope import get_owned
from tunery.datasets.rows import Row, read_rows
from tunery.schemas.estimates import Estimate, Prompts, Shape
from tunery.schemas.hyperparameters import MAX_STEPS, Hyperparameters
from tunery.schemas.jobs import JobRequest
from tunery.schemas.models import CatalogEntry
from tunery.serving import templates
from tunery.serving.base_models import own_template
from tunery.serving.gateway import MAX_CHARACTERS_PER_TOKEN
from tunery.serving.models import callable_target
from tunery.trainer_jobs import estimates, pinning
from tunery.trainer_jobs.admission import settle_hyperparameters
from tunery.trainer_jobs.tables import FileRow
from tunery.weights import description_folder, model_size
from tunery.workflows.grader_runs import GraderRuns

SAMPLED_ROWS = 2000


def estimate_job(runs: GraderRuns, caller: Caller, request: JobRequest) -> Estimate:
    platform, method = runs.platform, request.method.reinforcement
    ids = {"training_file": request.training_file, "validation_file": request.validation_file}
    with platform.db.read() as session:
        target = callable_target(platform, session, caller, request.model)
        catalog.require_offered(session, target.base_model_id)
        files = {name: get_owned(session, FileRow, caller.tenant_id, each, name) for name, each in ids.items() if each}
    settings = settle_hyperparameters(request, target)
    independent = method.evaluation_grader
    job = estimates.Proposal(
        tenant_id=caller.tenant_id,
        base_model_id=target.base_model_id,
        training_file_id=request.training_file,
        grader=pinning.stored(pinning.pin(platform, caller, method.grader)),
        evaluation_grader=pinning.stored(pinning.pin(platform, caller, independent)) if independent else None,
        hyperparameters=settings.model_dump(),
    )
    with runs.turn(caller.tenant_id) as scratch:
        try:
            folder = description_folder(catalog.located(platform.settings, target.base))
        except OSError:
            raise ApiError(
                503, f"The tokenizer of {target.base.id} could not be fetched.", "model", "model_unavailable"
            ) from None
        prompts = {}
        for name, file in files.items():
            rows = read_rows(runs.download(file.blob_key, scratch / name), name, file.dataset)
            prompts[name.removesuffix("_file")] = _measure(rows, name, folder, target.base, settings)
    if (steps := settings.steps_for(prompts["training"].rows)) > MAX_STEPS:
        raise ApiError(
            400, f"The job would take {steps:,} steps, and the limit is {MAX_STEPS:,}. Lower n_epochs.", "n_epochs"
        )
    with platform.db.read() as session:
        return estimates.before_start(platform.settings, session, job, Shape(size=model_size(folder), **prompts))


def _measure(rows: Iterator[Row], name: str, folder: Path, entry: CatalogEntry, settings: Hyperparameters) -> Prompts:
    """Every row is counted, and an even sample of them is tokenised."""
    template, room = entry.chat_template or own_template(folder), entry.context_length - settings.max_completion_tokens
    draw, lengths, count = random.Random(0), list[int](), 0
    for count, row in enumerate(rows, start=1):
        if (place := count - 1 if count <= SAMPLED_ROWS else draw.randrange(count)) >= SAMPLED_ROWS:
            continue
        try:
            text = templates.render(
                template, [each.for_template() for each in row.messages], enable_thinking=settings.thinking
            )
        except (TemplateError, TypeError) as error:
            raise row.error(name, f"messages: the model's chat template refuses them: {error}") from None
        (encoding,) = _tokenizer(folder).encode_batch(
            [text[: MAX_CHARACTERS_PER_TOKEN * entry.context_length]], add_special_tokens=False
        )
        if len(encoding) > room:
            problem = (
                f"the prompt and max_completion_tokens exceed the model's context of {entry.context_length:,} tokens"
            )
            raise row.error(name, f"messages: {problem}. Shorten the prompt or lower max_completion_tokens.")
        lengths[place : place + 1] = [len(encoding)]
    return Prompts.of(lengths, count)


@lru_cache(maxsize=4)
def _tokenizer(folder: Path) -> Tokenizer:
    """Unlike transformers, this library does not bring torch."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
