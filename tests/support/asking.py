"""Short ways to ask a model through the stock `openai` client."""

import pytest

MESSAGES = [
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    {"role": "user", "content": "hi"},
]


def ask(tenant, model, **options):
    options = {"messages": MESSAGES, "temperature": 0, "max_completion_tokens": 10, **options}
    return tenant.openai.with_options(max_retries=0).chat.completions.create(model=model, **options)


def logprobs(tenant, model, **options):
    return [entry.logprob for entry in ask(tenant, model, logprobs=True, **options).choices[0].logprobs.content]


def near(values):
    return pytest.approx(values, abs=1e-3)


def streamed(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
