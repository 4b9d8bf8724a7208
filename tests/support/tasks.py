"""A task that the tiny model learns in a few steps: write letters."""

MODEL = "test/tiny"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK = {"batch_size": 2, "group_size": 8, "max_completion_tokens": 8, "lora_rank": 4}
LETTERS = """
def grade(sample, item):
    return sum(c.isascii() and c.isalpha() for c in sample["output_text"]) / 8
"""


def rows(count, **fields):
    return [{"messages": [{"role": "user", "content": f"row {at}"}], "at": at, **fields} for at in range(count)]


def python(source):
    return {"type": "python", "source": source}


def start(tenant, source=LETTERS, data=None, **options):
    options = {"model": MODEL, "seed": 1, "grader": python(source), **QUICK, **options}
    return tenant.sdk.jobs.create(data=rows(8) if data is None else data, **options)


def job_body(file_id, source=LETTERS, **hyperparameters):
    reinforcement = {"grader": python(source), "hyperparameters": hyperparameters}
    return {
        "model": MODEL,
        "training_file": file_id,
        "method": {"type": "reinforcement", "reinforcement": reinforcement},
    }
