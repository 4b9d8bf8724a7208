"""Checks a job's rows, grader and prompt lengths, and fills the model cache, before anything is billed."""

from tunery.datasets.rows import row_error
from tunery.engine.attempt import Attempt
from tunery.runner.inputs import fetch_rows, open_grader
from tunery.schemas.attempts import Admission, JobSpec
from tunery.schemas.base import InvalidInputError


def admit(attempt: Attempt, spec: JobSpec) -> Admission:
    files = fetch_rows(attempt, spec)
    with open_grader(spec) as grader:
        grader.check()
    attempt.progress()

    # Imported last, so that a bad row or grader is reported without the wait for transformers.
    from tunery.engine.text import Tokenizer
    from tunery.weights import linear_modules, model_folder

    folder = model_folder(spec.base_model)
    tokenizer = Tokenizer(folder, spec.base_model.chat_template)
    context, answer = spec.base_model.context_length, spec.hyperparameters.max_completion_tokens
    for name, rows in files.items():
        for row in rows:
            try:
                length = len(tokenizer.render(row.messages, spec.hyperparameters.thinking))
            except InvalidInputError as error:
                raise row_error(name, row.line, error.message) from None
            if length + answer > context:
                raise row_error(
                    name,
                    row.line,
                    f"messages: the prompt's {length:,} tokens and max_completion_tokens ({answer:,}) exceed the "
                    f"model's context of {context:,} tokens. Shorten the prompt or lower max_completion_tokens.",
                )
            attempt.progress()
    return Admission(training_rows=len(files["training_file"]), modules=linear_modules(folder))
