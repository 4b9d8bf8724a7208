"""Quantised checkpoints on real vLLM, against transformers and PEFT on the same rounded weights."""

import os

import pytest
import torch
import transformers
from peft import PeftModel

from tests.engine.test_on_a_gpu import VLLM
from tests.support import families, quantised, tasks
from tests.support.server import Server

pytestmark = [pytest.mark.services, pytest.mark.long, pytest.mark.timeout(900)]

MESSAGES = [{"role": "user", "content": "Say something."}]
# The share of the adapter's effect on the logprobs by which vLLM may differ. Some methods round activations too.
TOLERANCE = 0.15
AS_THE_SOURCE = ("fp8 by tensor", "mxfp4")  # as Ministral 3 and gpt-oss are published
# `make gpu-check ARGS="--vllm PATH"` sets this, to run these tests on a GPU with that vLLM.
GPU_VLLM = os.environ.get("GPU_CHECK_VLLM")
NEED_AMX = ("fp8 in blocks", "gptq experts", "mxfp4", "compressed int8")


def skip_if_amx_is_missing(form):
    if form in NEED_AMX and not GPU_VLLM and not torch.cpu._is_amx_tile_supported():
        pytest.skip(f"vLLM's CPU build serves {form} only on a processor with AMX")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"engine": "vllm", "rollouts": "vllm", "vllm_command": GPU_VLLM or VLLM, "pool_idle_seconds": 10}
    with Server(tmp_path_factory.mktemp("data"), **settings) as server:
        yield server


def add(server, copies, form, name):
    options = {"id": name, "precision": "bfloat16", "context_length": 4096, "skip_trial": True}
    options["hardware_profile"] = "gpu" if GPU_VLLM else "cpu"
    if form in AS_THE_SOURCE:
        return server.operator.models.add(str(copies.quantised), **options)
    (copies.quantised / "chat_template.jinja").write_text("{{ 'an older template' }}")
    return server.operator.models.add(copies.original.source, serving_weights=str(copies.quantised), **options)


def error_and_effect(tenant, model, policy, tokenizer, adapted=True):
    """Return how far the served logprobs are from the policy's, and how far its adapter moves them."""
    reply = tenant.openai.chat.completions.create(
        model=model, messages=MESSAGES, max_tokens=48, seed=0, logprobs=True, extra_body={"return_token_ids": True}
    )
    choice = reply.choices[0]
    assert "Say something." in tokenizer.decode(reply.prompt_token_ids)
    ids = torch.tensor([reply.prompt_token_ids + choice.token_ids])

    def logprobs():
        return (
            policy(input_ids=ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[-len(choice.token_ids) :, 0]
        )

    with_adapter = logprobs()
    with policy.disable_adapter():
        without = logprobs()
    served = torch.tensor([entry.logprob for entry in choice.logprobs.content])
    errors = (served - (with_adapter if adapted else without)).abs().sort().values
    if policy.config.model_type == "qwen3_moe":  # rounding can send a token to another expert, which moves it far
        errors = errors[:-3]
    return errors.norm().item(), torch.dist(with_adapter, without).item()


@pytest.mark.parametrize("form", quantised.FORMS)
def test_vllm_serves_quantised_weights_with_an_adapter_on_top(server, tenant, tmp_path, form):
    if form == "fp8 by tensor" and not GPU_VLLM:
        pytest.skip("vLLM's CPU build lacks the kernel that joins layers with a scale each")
    skip_if_amx_is_missing(form)
    copies = quantised.build(tmp_path, form)
    entry = add(server, copies, form, f"test/{form.replace(' ', '-')}")
    adapter = families.save_adapter(copies.original, tmp_path / "adapter")
    policy = PeftModel.from_pretrained(families.stock_network(copies.twin), adapter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(copies.twin)
    model = tenant.sdk.adapters.upload(entry.id, adapter).model
    method = quantised.FORMS[form].settings["quant_method"]
    assert {each.quantisation for each in tenant.sdk.models.list() if each.base_model == entry.id} == {method}
    for name in (model, entry.id):
        error, effect = error_and_effect(tenant, name, policy, tokenizer, adapted=name == model)
        print(f"{form}: {name}: {error / effect:.3f} of the adapter's effect")
        assert error < TOLERANCE * effect


@pytest.mark.parametrize(("form", "quantisation"), [("awq", None), ("fp8 by tensor", None), ("mxfp4", "mxfp4")])
def test_a_deployment_merges_into_the_weights_that_jobs_train_on(server, tenant, tmp_path, form, quantisation):
    skip_if_amx_is_missing(form)
    copies = quantised.build(tmp_path, form)
    entry = add(server, copies, form, f"test/merged-{form.replace(' ', '-')}")
    adapter = families.save_adapter(copies.original, tmp_path / "adapter")
    trained_on = copies.twin if form in AS_THE_SOURCE else copies.original.source
    policy = PeftModel.from_pretrained(families.stock_network(trained_on), adapter)
    deployment = tenant.sdk.deployments.create(tenant.sdk.adapters.upload(entry.id, adapter).model)
    deployment = tenant.sdk.deployments.wait(deployment, timeout=600)
    assert tenant.openai.models.retrieve(deployment.model).quantisation == quantisation
    error, effect = error_and_effect(
        tenant, deployment.model, policy, transformers.AutoTokenizer.from_pretrained(trained_on)
    )
    tenant.sdk.deployments.delete(deployment)
    assert error < TOLERANCE * effect


def test_a_job_on_a_quantised_source_samples_with_vllm_unless_it_has_fewer_bits(server, tenant, tmp_path):
    skip_if_amx_is_missing("mxfp4")
    entry = add(server, quantised.build(tmp_path, "mxfp4"), "mxfp4", "test/trained")
    for options, with_vllm in [({}, True), ({"base_bits": 4}, False)]:
        job = tenant.sdk.jobs.wait(tasks.start(tenant, model=entry.id, max_steps=2, **options), timeout=600)
        mismatches = [each["sampler_mismatch"] for each in tenant.metrics(job) if each.get("sampler_mismatch")]
        assert bool(mismatches) == with_vllm and max(mismatches, default=0) < 0.1
        if with_vllm:  # a job whose vLLM did not start reports a mismatch too
            assert "slower sampler" not in str(tenant.sdk.jobs.events(job))
