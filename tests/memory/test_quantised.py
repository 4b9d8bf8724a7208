"""Plans for jobs with fewer `base_bits`, and for serving quantised weights."""

from pathlib import Path

import pytest

from tests.memory.test_plans import EIGHT, ENTRIES, L4, demand
from tests.memory.test_refusals import on_card, on_sqlite, refusal
from tunery.catalog.shipped import DIMENSIONS
from tunery.memory.budget import Capacity, DoesNotFitError
from tunery.memory.demand import TrainingDemand
from tunery.memory.dimensions import Dimensions
from tunery.memory.footprints import GIB, usable
from tunery.memory.serving import plan_vllm
from tunery.memory.training import plan_training
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import Quantisation, ServingWeights
from tunery.trainer_jobs.estimates.cost_model import MACHINES, QUANTISED_READS, Load, sampling_seconds
from tunery.weights import model_size

GPT_OSS = "openai/gpt-oss-20b"


@pytest.mark.parametrize(("name", "gibibytes", "bits"), [(EIGHT, 15, 8), (EIGHT, 11, 4), (GPT_OSS, 22, 4)])
def test_a_refusal_names_the_most_bits_that_fit(name, gibibytes, bits):
    card = Capacity(gibibytes * GIB)
    with pytest.raises(DoesNotFitError, match=f"et base_bits to {bits},"):
        plan_training(demand(name), card)
    plan = plan_training(demand(name, base_bits=bits), card)
    assert plan.hardware.base_bits == bits and plan.peak_bytes < usable(card.bytes, "cuda")


def test_a_refusal_does_not_name_bits_that_would_not_fit_either():
    with pytest.raises(DoesNotFitError, match=r"5\.9 GiB for weights in 4 bits") as refused:
        plan_training(demand(EIGHT, base_bits=4), Capacity(6 * GIB))
    assert "base_bits" not in str(refused.value)


def test_a_job_with_fewer_bits_gets_no_vllm_however_much_room_there_is():
    card = Capacity(80 * GIB)
    assert plan_training(demand(EIGHT), card, with_vllm=True).vllm
    assert not plan_training(demand(EIGHT, base_bits=8), card, with_vllm=True).vllm


def test_the_bytes_that_serving_weights_save_become_cache_but_not_in_a_merged_model():
    plain, model = ENTRIES[EIGHT], DIMENSIONS[EIGHT]
    weights = ServingWeights(source="acme/awq", quantisation=Quantisation(method="awq", weight_bytes=6 * GIB))
    entry = plain.model_copy(update={"serving_weights": weights})
    saved = plan_vllm(entry, model, L4, 0).cache_bytes - plan_vllm(plain, model, L4, 0).cache_bytes
    assert saved == 2 * model.weights - 6 * GIB
    assert plan_vllm(entry.merged(None), model, L4, 0) == plan_vllm(plain, model, L4, 0)
    jobs = [TrainingDemand(each, model, Hyperparameters(), "reinforcement", 512) for each in (entry, plain)]
    assert len({plan_training(job, Capacity(80 * GIB), with_vllm=True).vllm for job in jobs}) == 1


def test_an_estimate_allows_for_expanding_every_expert_at_every_token(family_entry):
    entry = family_entry("qwen3-moe")
    size = model_size(Path(entry.source))
    load = Load(prompts=1, samples=1, mean_prompt=1, longest_prompt=1, mean_answer=2, longest_answer=2)
    full, rounded = (sampling_seconds(size, entry.hardware.with_base_bits(bits), load, 2) for bits in (16, 4))
    expanded_bytes = 4 * Dimensions.read(Path(entry.source)).body_weights
    assert rounded - full > 2 * (QUANTISED_READS - 1) * expanded_bytes / MACHINES["cpu"].weight_bandwidth


@on_sqlite
def test_a_job_and_a_trainer_that_fit_only_in_fewer_bits_are_taken_as_advised(platform):
    client = (stage := on_card(platform, 16)).tenant()
    assert client.get(f"/v1/models/{EIGHT}").json()["cannot_train"] is None
    trainer = {"name": "a", "model": EIGHT}
    assert "et base_bits to 8" in refusal(client.post("/v1/trainers", json=trainer))
    job = stage.admit(stage.submit(client, EIGHT, base_bits=8))
    spec = stage.workload(job).get("spec").json()
    assert (spec["hyperparameters"]["base_bits"], spec["vllm_command"]) == (8, None)
    made = client.post("/v1/trainers", json=trainer | {"hyperparameters": {"base_bits": 8}}).raise_for_status().json()
    assert client.get(f"/v1/fine_tuning/jobs/{made['job_id']}").json()["hyperparameters"]["base_bits"] == 8


@on_sqlite
def test_the_previous_releases_workloads_are_sent_no_field_that_they_would_refuse(stage):
    spec = stage.workload(stage.admit(stage.submit(stage.tenant(), EIGHT))).get("spec").json()
    assert not {"base_bits", "quantisation", "serving_weights"} & {*spec["hyperparameters"], *spec["base_model"]}
