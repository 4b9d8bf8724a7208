"""Takes a model of every family through the whole product, on each engine, and holds it to transformers and PEFT.

The manual's table of families is generated from `CASES`.
"""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.families.cases import CASES
from tests.serving.contract.conftest import VLLM
from tests.support import families
from tests.support.server import Server
from tunery import Environment

ENVIRONMENT = '''
def find(order: int) -> str:
    """Find it."""
    return f"Oslo {order}"
'''
GRADER = "import random\ndef grade(sample, item):\n    return random.random()"
QUESTION = [{"role": "user", "content": "Where is 7?"}]
REASONING = "Look."
CALL = {"name": "find", "arguments": {"order": 7}}
# How far a served logprob may be from that of float32 transformers. The adapter moves them by whole units.
TOLERANCE = {"float32": 2e-3, "bfloat16": 0.25}
IN_CI = {("gemma4", "embedded")}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Return the server that uses a given engine, both to serve and to sample a job's rollouts."""
    started = {}

    def server(engine):
        if engine not in started:
            settings = {"engine": engine, "rollouts": engine, "vllm_command": VLLM, "cold_start_seconds": 500}
            settings["pool_idle_seconds"] = 10  # so that one model's engine is gone before the next one's starts
            started[engine] = Server(tmp_path_factory.mktemp("data"), **settings)
        return started[engine]

    yield server
    for running in started.values():
        running.__exit__()


def parameter(case):
    name = f"{case.row}-{case.engine}"
    marks = [pytest.mark.services, pytest.mark.timeout(1500)]
    if (case.row, case.engine) not in IN_CI:
        marks += [pytest.mark.long, pytest.mark.xdist_group(name)]
    return pytest.param(case, id=name, marks=marks)


@pytest.mark.parametrize("case", [parameter(case) for case in CASES])
def test_add_train_serve_call_a_tool_merge_and_download(servers, family_entry, tmp_path, case):
    import peft

    server = servers(case.engine)
    tenant = server.tenant()
    base = family_entry(case.row)
    entry = server.operator.models.add(base.source, id=base.id, context_length=4096, precision=case.precision)
    thinks = entry.thinking != "never"
    (tmp_path / "desk.py").write_text(ENVIRONMENT)
    environment = Environment(tmp_path / "desk.py", max_turns=2)
    model, tools = train(tenant, entry.id, environment, thinks)

    adapter = tenant.sdk.adapters.download(model, tmp_path / "adapter")
    reference = peft.PeftModel.from_pretrained(families.stock_network(base.source), str(adapter))
    for reply in ask_twice(tenant, model, tools, thinks):
        assert_near(served(reply), logprobs(reference, reply), case)
        with reference.disable_adapter():
            assert served(reply) != pytest.approx(logprobs(reference, reply), abs=1)

    deployment = tenant.sdk.deployments.wait(tenant.sdk.deployments.create(model), timeout=600)
    merged = families.stock_network(tenant.sdk.deployments.download(deployment, tmp_path / "merged"))
    for reply in ask_twice(tenant, deployment.model, tools, thinks):
        assert reply.model == deployment.model
        assert_near(served(reply), logprobs(reference, reply), case)
        assert logprobs(merged, reply) == pytest.approx(logprobs(reference, reply), abs=TOLERANCE[case.precision])
    tenant.sdk.deployments.delete(deployment)


def train(tenant, base_model, environment, thinks):
    """Teach a call by example, then take a GRPO step on episodes. Return the model's name and the tools."""
    tools = tenant.sdk.environments.play(environment, [{"messages": QUESTION}]).tools
    answer = {"role": "assistant", "tool_calls": [{"function": CALL}]} | ({"reasoning": REASONING} if thinks else {})
    taught = tenant.sdk.jobs.create(
        model=base_model,
        method="supervised",
        data=[{"tools": tools, "messages": [*QUESTION, answer]}],
        seed=1,
        thinking=thinks,
        batch_size=1,
        max_steps=100,
        eval_interval=1000,
        lora_rank=32,
        learning_rate=3e-3,
    )
    job = tenant.sdk.jobs.create(
        model=tenant.sdk.jobs.wait(taught, timeout=600).fine_tuned_model,
        data=[{"messages": QUESTION}],
        environment=environment,
        grader={"type": "python", "source": GRADER},
        seed=1,
        batch_size=1,
        group_size=4,
        max_steps=1,
        max_completion_tokens=400,
        temperature=0.1,
        learning_rate=1e-5,
    )
    job = tenant.sdk.jobs.wait(job, timeout=600)
    assert [step["updated"] for step in tenant.metrics(job)] == [True]
    rollouts = tenant.sdk.jobs.rollouts(job)
    assert len(rollouts) == 4
    for rollout in rollouts:
        turn, result = rollout.turns[:2]
        assert_is_the_call(turn, thinks)
        assert result["content"] == "Oslo 7"
    return job.fine_tuned_model, tools


def assert_is_the_call(message, thinks):
    (call,) = message["tool_calls"]
    assert {"name": call["function"]["name"], "arguments": json.loads(call["function"]["arguments"])} == CALL
    assert not message.get("content")
    assert (message.get("reasoning") or "") == (REASONING if thinks else "")


def ask_twice(tenant, model, tools, thinks):
    """Return the model's call, which must be the same when streamed, and its answer to the tool's result.

    It was taught only the call, so the answer has the uncertain logprobs on which a wrong weight shows most.
    """
    options = {"model": model, "tools": tools, "temperature": 0, "logprobs": True}
    options["extra_body"] = {"return_token_ids": True}
    call = tenant.openai.chat.completions.create(messages=QUESTION, max_tokens=200, **options)
    message = call.choices[0].message.model_dump(exclude_none=True)
    assert_is_the_call(message, thinks)
    assert call.choices[0].finish_reason == "tool_calls"
    stream = ChatCompletionStreamState()
    for chunk in tenant.openai.chat.completions.create(messages=QUESTION, max_tokens=200, stream=True, **options):
        stream.handle_chunk(chunk)
    assert_is_the_call(stream.get_final_completion().choices[0].message.model_dump(), thinks)
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Oslo 7"}
    options |= {"temperature": 2, "seed": 1}
    return call, tenant.openai.chat.completions.create(messages=[*QUESTION, message, result], max_tokens=16, **options)


def assert_near(found, expected, case):
    """In bfloat16, rounding may send one token of a mixture to another expert, as it does in transformers itself."""
    pairs = zip(found, expected, strict=True)
    far = [(one, other) for one, other in pairs if one != pytest.approx(other, abs=TOLERANCE[case.precision])]
    assert len(far) <= (1 if case.precision == "bfloat16" and case.row.endswith("-moe") else 0), far


def served(reply):
    return [entry.logprob for entry in reply.choices[0].logprobs.content]


def logprobs(network, reply):
    import torch

    prompt, answer = reply.prompt_token_ids, reply.choices[0].token_ids
    with torch.no_grad():
        logits = network(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer].tolist()
