"""Checks a job's rows, grader and prompt lengths, and fills the model cache, before anything is billed."""

from tunery.datasets.store import RowStore
from tunery.engine.attempt import Attempt
from tunery.graders.scorers import open_scorer
from tunery.runner.inputs import fetch_rows, job_host
from tunery.schemas.attempts import Admission, JobSpec
from tunery.schemas.base import InvalidInputError
from tunery.schemas.estimates import Prompts, Shape


def admit(attempt: Attempt, spec: JobSpec) -> Admission:
    graders = {"training_file": (spec.grader, None), "validation_file": (spec.grader, spec.evaluation_grader)}
    files = {name: fetch_rows(attempt, name, dataset, graders[name]) for name, dataset in spec.files.items()}
    host = job_host(attempt, spec)
    for grader in filter(None, (spec.grader, spec.evaluation_grader)):
        with open_scorer(grader, host):
            attempt.progress()

    # Imported last, so that a bad row or grader is reported without the wait for transformers.
    from tunery.engine.text import Tokenizer
    from tunery.weights import linear_modules, model_folder, model_size

    folder = model_folder(spec.base_model)
    tokenizer = Tokenizer(folder, spec.base_model.chat_template)
    context, answer = spec.base_model.context_length, spec.hyperparameters.max_completion_tokens
    lengths: dict[str, list[int]] = {name: [] for name in files}
    for name, rows in files.items():
        for row in rows:
            try:
                length = len(tokenizer.render(row.messages, spec.hyperparameters.thinking))
            except InvalidInputError as error:
                raise row.error(name, error.message) from None
            if length + answer > context:
                raise row.error(
                    name,
                    f"messages: the prompt's {length:,} tokens and max_completion_tokens ({answer:,}) exceed the "
                    f"model's context of {context:,} tokens. Shorten the prompt or lower max_completion_tokens.",
                )
            lengths[name].append(length)
            attempt.progress()
    overlap = _overlap(files["training_file"], files["validation_file"]) if "validation_file" in files else []
    shape = Shape(
        size=model_size(folder), **{name.removesuffix("_file"): Prompts.of(each) for name, each in lengths.items()}
    )
    return Admission(training_rows=shape.training.rows, overlap=overlap, modules=linear_modules(folder), shape=shape)


def _overlap(training: RowStore, validation: RowStore) -> list[str]:
    held_out = {row.fingerprint for row in validation}
    seen = held_out.intersection(row.fingerprint for row in training)
    return [row.place for row in validation if row.fingerprint in seen]
