"""Admission, a job's first workload, which is not billed.

It checks the job's rows, graders and prompt lengths, and downloads the base model into the model cache.
"""

from contextlib import closing
from typing import Any

from tunery.answers.no_room import how_to_make_room
from tunery.answers.schema_trials import TrialProcess
from tunery.datasets.holdout import split_lengths, validation_name
from tunery.datasets.rows import Row
from tunery.datasets.store import RowStore
from tunery.engine.attempt import Attempt
from tunery.engine.faults import loading_model
from tunery.environments.backends import open_environment
from tunery.environments.policies import require_known_tools, require_playable
from tunery.families.templates import format_of, template_of
from tunery.graders.scorers import open_scorer
from tunery.graders.types import Host
from tunery.learner.steps.types import count_sampled
from tunery.memory.budget import Capacity
from tunery.runner.inputs import choose_held_out, fetch_rows, job_host, split_files
from tunery.runner.sizing import plan_job
from tunery.schemas.attempts import Admission, JobSpec
from tunery.schemas.base import InvalidInputError
from tunery.schemas.estimates import Lengths, Shape
from tunery.schemas.tasks import Task
from tunery.weights import linear_modules, model_folder, model_size

Tools = list[dict[str, Any]] | None


def admit(attempt: Attempt, spec: JobSpec) -> Admission:
    """Return what the control plane needs to plan the job, or raise an error that tells the tenant what to change."""
    if spec.external:  # a trainer has no files: the tenant sends each step's episodes
        return Admission(training_rows=1, modules=linear_modules(model_folder(spec.base_model)))
    graders = {task.param("training_file"): [task.grader] for task in spec.tasks}
    graders |= {task.param(task.validation_source): task.graders for task in spec.tasks}
    files = {name: fetch_rows(attempt, name, dataset, graders.get(name, [])) for name, dataset in spec.files.items()}
    held_out = choose_held_out(attempt, spec, files)
    with closing(TrialProcess()) as schema_trials:
        for task in spec.tasks:
            schema_trials.require_enforceable(task)
            attempt.progress()
    host = job_host(attempt, spec)
    tools: dict[str, Tools] = {}  # by file
    for task in spec.tasks:
        try:
            tools |= dict.fromkeys(task.files, _check_task(attempt, host, task, files))
        except InvalidInputError as error:
            prefix = f"tasks.{task.name}: " if task.name else ""
            raise InvalidInputError(prefix + error.message, error.param) from None

    # Imported last, so that a bad row or grader is reported without the wait for transformers.
    from tunery.engine.text import Tokenizer
    from tunery.runner.training.sft_examples import sft_examples

    entry = spec.base_model
    settings = spec.hyperparameters
    folder = model_folder(entry)
    with loading_model():
        tokenizer = Tokenizer(folder, template_of(entry, folder))

    held_to_schema = {name for task in spec.tasks if task.response_format for name in task.files}

    def measure(name: str, row: Row) -> tuple[list[int], int]:
        """Return a row's tokens and, in a supervised job, how many tokens it trains on."""
        if not spec.tasks:
            examples = sft_examples(row.conversation, tokenizer, entry, settings.thinking)
            return examples[-1].token_ids, count_sampled(examples)
        opening = row.opening
        if name in held_to_schema:
            opening.require_no_tools()
        opening.require_tool_support(entry)
        format_of(entry).render_seconds(opening.messages)  # this refuses a conversation that serving would refuse
        thinking = settings.thinking and name not in held_to_schema
        prompt = tokenizer.render(opening.messages, thinking, tools[name] or opening.template_tools)
        max_tokens = settings.max_completion_tokens
        if len(prompt) + max_tokens > entry.context_length:
            advice = how_to_make_room(len(prompt), entry.context_length, "max_completion_tokens")
            raise InvalidInputError(
                f"messages: the prompt's {len(prompt):,} tokens and max_completion_tokens ({max_tokens:,}) exceed "
                f"the model's context of {entry.context_length:,} tokens. {advice}."
            )
        return prompt, 0

    lengths = {name: Lengths() for name in files}
    for name, rows in files.items():
        for row in rows:
            try:
                lengths[name].add(*measure(name, row))
            except InvalidInputError as error:
                raise row.error(name, error.message) from None
            attempt.progress()
    prompts = split_lengths({name: lengths[name].prompts() for name in files}, held_out)
    shape = Shape.of(model_size(folder), prompts, [task.weight for task in spec.tasks])
    if spec.memory_bytes:
        capacity = Capacity(spec.memory_bytes, pool=spec.gpus)
        plan_job(spec, capacity, shape.longest_prompt)  # this raises if the job cannot fit
    overlap = _overlap(files, held_out, supervised=not spec.tasks)
    return Admission(training_rows=shape.training.rows, overlap=overlap, modules=linear_modules(folder), shape=shape)


def _check_task(attempt: Attempt, host: Host, task: Task, files: dict[str, RowStore]) -> Tools:
    """Load a task's graders, and reset its environment with each file's first row. Return the environment's tools."""
    for grader in task.graders:
        with open_scorer(grader, host):
            attempt.progress()
    with open_environment(task.environment, host, task.graders) as environment:
        if not environment:
            return None
        for name in task.files:
            for _ in require_known_tools(environment, files[name], name):
                attempt.progress()
            require_playable(environment, files[name][0], name)
        return environment.tools


def _overlap(files: dict[str, RowStore], held_out: dict[str, set[int]], supervised: bool) -> list[str]:
    """Return the places of the validation rows whose prompts are also in a training file."""

    def fingerprint(row: Row) -> bytes:
        return (row.conversation if supervised else row).fingerprint

    files = split_files(files, held_out)
    sources = {validation_name(name): name for name in held_out}
    validation = [
        (fingerprint(row), row.place if name == "validation_file" else f"{sources.get(name, name)}, {row.place}")
        for name, rows in files.items()
        if name.endswith("validation_file")
        for row in rows
    ]
    training = (row for name, rows in files.items() if validation and name.endswith("training_file") for row in rows)
    shared = {prompt for prompt, _ in validation}.intersection(map(fingerprint, training))
    return [place for prompt, place in validation if prompt in shared]
