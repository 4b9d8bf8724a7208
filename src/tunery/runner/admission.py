"""Checks a job's rows, graders and prompt lengths, and fills the model cache, before anything is billed."""

from typing import Any

from tunery.datasets.rows import Row
from tunery.datasets.store import RowStore
from tunery.engine.attempt import Attempt
from tunery.environments.hosts import open_environment
from tunery.environments.players import follow_script
from tunery.graders.scorers import open_scorer
from tunery.graders.types import Host
from tunery.memory.budget import Capacity
from tunery.runner.inputs import fetch_rows, job_host
from tunery.runner.sizing import plan_job
from tunery.schemas.attempts import Admission, JobSpec
from tunery.schemas.base import InvalidInputError
from tunery.schemas.estimates import Lengths, Shape
from tunery.schemas.tasks import Task
from tunery.weights import linear_modules, model_folder, model_size

Tools = list[dict[str, Any]] | None


def admit(attempt: Attempt, spec: JobSpec) -> Admission:
    if spec.external:
        return Admission(training_rows=1, modules=linear_modules(model_folder(spec.base_model)))
    graders = {task.param("training_file"): [task.grader] for task in spec.tasks}
    graders |= {task.param("validation_file"): task.graders for task in spec.tasks}
    files = {name: fetch_rows(attempt, name, dataset, graders.get(name, [])) for name, dataset in spec.files.items()}
    host, tools = job_host(attempt, spec), dict[str, Tools]()
    for task in spec.tasks:
        try:
            tools |= dict.fromkeys(task.files, _load(attempt, host, task, files))
        except InvalidInputError as error:
            raise InvalidInputError(f"tasks.{task.name}: " * bool(task.name) + error.message, error.param) from None

    # Imported last, so that a bad row or grader is reported without the wait for transformers.
    from tunery.engine.text import Tokenizer
    from tunery.runner.training.sft_examples import lessons

    entry, settings = spec.base_model, spec.hyperparameters
    tokenizer = Tokenizer(folder := model_folder(entry), entry.chat_template)

    def measure(name: str, row: Row) -> tuple[list[int], int]:
        if not spec.tasks:
            taught = lessons(row.conversation, tokenizer, entry, settings.thinking)
            return taught[-1].token_ids, sum(sum(each.sampled) for each in taught)
        prompt, answer = tokenizer.render(row.messages, settings.thinking, tools[name]), settings.max_completion_tokens
        if len(prompt) + answer > entry.context_length:
            raise InvalidInputError(
                f"messages: the prompt's {len(prompt):,} tokens and max_completion_tokens ({answer:,}) exceed the "
                f"model's context of {entry.context_length:,} tokens. "
                "Shorten the prompt or lower max_completion_tokens."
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
    prompts = {name: each.prompts() for name, each in lengths.items()}
    shape = Shape.of(model_size(folder), prompts, [task.weight for task in spec.tasks])
    if spec.memory_bytes:
        plan_job(spec, Capacity(spec.memory_bytes), shape.longest_prompt)  # which raises if the job cannot fit
    overlap = _overlap(files, supervised=not spec.tasks)
    return Admission(training_rows=shape.training.rows, overlap=overlap, modules=linear_modules(folder), shape=shape)


def _load(attempt: Attempt, host: Host, task: Task, files: dict[str, RowStore]) -> Tools:
    """Loads its graders and its environment, which is reset from each file's first row. It gives the tools."""
    for grader in task.graders:
        with open_scorer(grader, host):
            attempt.progress()
    with open_environment(task.environment, host, task.graders) as environment:
        if not environment:
            return None
        for name in task.files:
            failure = follow_script(environment, (row := files[name][0]).item, [], "").failure
            if failure and failure.error and failure.score() is None:
                raise row.error(name, failure.error)
        return environment.tools


def _overlap(files: dict[str, RowStore], supervised: bool) -> list[str]:
    """Where a validation file has a prompt that any training file has too."""

    def fingerprint(row: Row) -> bytes:
        return (row.conversation if supervised else row).fingerprint

    held_out = [
        (fingerprint(row), row.place if name == "validation_file" else f"{name}, {row.place}")
        for name, rows in files.items()
        if name.endswith("validation_file")
        for row in rows
    ]
    training = (row for name, rows in files.items() if held_out and name.endswith("training_file") for row in rows)
    seen = {each for each, _ in held_out}.intersection(map(fingerprint, training))
    return [place for each, place in held_out if each in seen]
