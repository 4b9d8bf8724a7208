"""A model with longrope gets one set of factors, chosen by its catalog entry's context, wherever it runs."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from tests.engine.embedded.test_architectures import TEXT, endless_harness
from tests.engine.embedded.test_scheduler import assert_like
from tests.engine.replica.test_adapter_proof import spec_of, vllm
from tests.runner.merge.test_families import logprobs, run_merge
from tests.support import families
from tunery.engine.model import load_model
from tunery.engine.replica.commands import rollout_command
from tunery.memory.budget import Capacity, DoesNotFitError
from tunery.memory.dimensions import Dimensions
from tunery.memory.footprints import GIB
from tunery.memory.serving import plan_vllm

SHORT_CONTEXT = 32


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    return families.build(tmp_path_factory.mktemp("phi"), "phi4-mini", original_max_position_embeddings=SHORT_CONTEXT)


def with_long_factors(network):
    """Return a network's logits as transformers gives them for the start of a long sequence."""

    def padded(input_ids):
        outputs = network(input_ids=torch.nn.functional.pad(input_ids, (0, SHORT_CONTEXT)))
        outputs.logits = outputs.logits[:, :-SHORT_CONTEXT]
        return outputs

    return padded


def test_a_short_context_is_stock_transformers_and_a_long_one_has_the_long_factors_throughout(entry):
    stock = families.stock_network(entry.source)
    short = load_model(entry.model_copy(update={"context_length": SHORT_CONTEXT})).network
    torch.testing.assert_close(logprobs(short, TEXT[:20]), logprobs(stock, TEXT[:20]))
    long = logprobs(load_model(entry).network, TEXT[:20])
    torch.testing.assert_close(long, logprobs(with_long_factors(stock), TEXT[:20]))
    assert (long - logprobs(stock, TEXT[:20])).abs().max() > 0.1


def test_an_answer_is_the_same_on_both_sides_of_the_short_context_and_beside_a_long_prompt(entry):
    harness = endless_harness(entry)
    runs = [harness.submit(TEXT[:length], max_tokens=8) for length in (10, SHORT_CONTEXT - 4)]
    harness.drain()
    for run in runs:
        assert_like(with_long_factors(families.stock_network(entry.source)), *run)


def test_a_merged_model_keeps_the_factors_that_it_was_trained_with(entry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapter = families.save_adapter(entry, tmp_path / "in")
    run_merge(entry, adapter, ["float32"])
    tuned = with_long_factors(PeftModel.from_pretrained(families.stock_network(entry.source), str(adapter)))
    merged = logprobs(families.stock_network("outputs"), TEXT[:20])
    torch.testing.assert_close(merged, logprobs(tuned, TEXT[:20]), atol=1e-3, rtol=0)


def test_a_memory_plan_never_cuts_a_long_context_to_a_short_one(family_entry):
    entry = family_entry("phi4-mini").model_copy(update={"hardware_profile": "gpu", "context_length": 8192})
    config = json.loads(Path(entry.source, "config.json").read_text())
    model = Dimensions.of(config | {"num_hidden_layers": 1000, "head_dim": 128})
    contexts = []
    for tenths in range(20, 150):
        try:
            contexts.append(plan_vllm(entry, model, Capacity(tenths * GIB // 10), 0).context_length)
        except DoesNotFitError:
            assert not contexts
    assert 4096 < contexts[0] <= 4096 + 256


@pytest.mark.parametrize(("context", "expected"), [(4096, "300"), (8192, "4097")])
def test_a_jobs_vllm_is_given_a_context_with_the_learners_factors(family_entry, context, expected):
    entry = family_entry("phi4-mini").model_copy(update={"context_length": context})
    command = rollout_command("vllm", entry, rank=8, port=1, tokens=300)
    assert command[command.index("--max-model-len") + 1] == expected


def test_a_model_is_added_with_the_short_context_unless_the_operator_chooses(server, tenant, entry):
    def added_context(**options):
        options |= {"id": "acme/long-rope", "tenant": tenant.id, "replace": True, "skip_trial": True}
        return server.operator.models.add(entry.source, **options).context_length

    assert [added_context(), added_context(context_length=512), added_context()] == [SHORT_CONTEXT, 512, 512]


@pytest.mark.services
@pytest.mark.long
@pytest.mark.timeout(600)
def test_real_vllm_chooses_the_same_factors(entry, tmp_path):
    expected = logprobs(load_model(entry).network, TEXT[:20])[-1].max().item()
    with vllm(spec_of(entry, 0), tmp_path) as http:
        request = {"model": entry.id, "prompt": TEXT[:20], "max_tokens": 1, "temperature": 0, "logprobs": 0}
        (choice,) = http.post("/v1/completions", json=request).raise_for_status().json()["choices"]
    assert choice["logprobs"]["token_logprobs"][0] == pytest.approx(expected, abs=1e-3)
