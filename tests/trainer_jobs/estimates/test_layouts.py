"""Estimates for several GPUs, and for jobs that work ahead."""

from dataclasses import replace

import pytest

from tests.support.staged import MODULES
from tunery.schemas.estimates import ModelSize, Prompts, Round, Shape, Work
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import HARDWARE_PROFILES
from tunery.schemas.pool_layouts import PoolLayout
from tunery.trainer_jobs.estimates import cost_model
from tunery.trainer_jobs.estimates.calibration import Calibration
from tunery.trainer_jobs.estimates.forecast import Evidence, Forecast

SIZE = ModelSize(layers=64, body_weights=3 * 10**10, head_weights=8 * 10**8, attention_width=8192, cache_width=1024)
SHAPE = Shape(size=SIZE, training=Prompts.of([500] * 100))
LOAD = cost_model.Load(16, 128, mean_prompt=500, longest_prompt=500, mean_answer=400, longest_answer=400)
GPU = HARDWARE_PROFILES["gpu"]
DIVIDED = PoolLayout(per_node=8, learner_ranks=4, sampler_replicas=4)


def learning(hardware=GPU, load=LOAD, **layout):
    return cost_model.learning_seconds(SIZE, hardware, load, load.prompts, PoolLayout(**layout))


def sampling(**layout):
    return cost_model.sampling_seconds(SIZE, GPU, LOAD, 400, PoolLayout(**layout))


def forecast(*calibrations, layout=cost_model.ONE_RANK, **settings):
    return Forecast(SHAPE, Hyperparameters(**settings), GPU, 1e9, Evidence(*[calibrations] * 3), layout=layout)


def step_of(sampling=3, learning=2, grading=4):
    seconds = {"sampling_seconds": sampling, "learning_seconds": learning, "grading_seconds": grading}
    step = Round(prompts=[500] * 4, answers=[-256] * 32, learned_groups=4, **seconds)
    return Work(training=step, other_seconds=0, first=False)


def calibrated(work, layout=cost_model.ONE_RANK, **settings):
    measured = Calibration(layout=layout)
    measured.observe(work, SHAPE, GPU, Hyperparameters(**settings))
    return measured


def test_ranks_divide_learning_but_shards_must_be_gathered_and_processes_share_a_cpu():
    whole = learning(per_node=4, learner_ranks=4)
    assert whole == pytest.approx(learning() / 4, rel=0.05)
    on_a_node = learning(per_node=4, learner_ranks=4, ranks_per_copy=4)
    assert whole < on_a_node < learning(nodes=4, learner_ranks=4, ranks_per_copy=4)
    one_group = replace(LOAD, prompts=1, samples=8)
    assert (
        learning(load=one_group) / 8 < learning(load=one_group, per_node=8, learner_ranks=8) < learning(load=one_group)
    )
    cpu = HARDWARE_PROFILES["cpu"]
    assert learning(cpu, nodes=2, learner_ranks=2) < 0.6 * learning(cpu)
    assert learning(cpu, per_node=2, learner_ranks=2) > 0.95 * learning(cpu)


def test_samplers_save_less_than_their_number_and_a_sharded_learner_samples_slowly():
    for layout in ({"sampler_replicas": 4}, {"sampler_replicas": 1, "tensor_parallel": 4}):
        assert sampling() / 4 < sampling(per_node=5, **layout) < sampling()
    assert sampling(per_node=4, learner_ranks=4) == sampling() < sampling(per_node=4, learner_ranks=4, ranks_per_copy=4)


@pytest.mark.parametrize(
    ("layout", "grading", "seconds"), [(PoolLayout(), 4, 5), (PoolLayout(), 7, 7), (DIVIDED, 1, 3), (DIVIDED, 4, 4)]
)
def test_with_work_ahead_the_slowest_of_the_stages_that_overlap_sets_the_pace(layout, grading, seconds):
    earlier = calibrated(step_of(grading=grading), layout)
    assert forecast(earlier, layout=layout).round_seconds("training") == pytest.approx(5 + grading)
    assert forecast(earlier, layout=layout, max_staleness=1).round_seconds("training") == pytest.approx(seconds)


def test_the_waits_that_work_ahead_hides_are_no_guide_for_a_job_without_it():
    ahead = calibrated(step_of(grading=0.5), max_staleness=1)
    earlier = [ahead, calibrated(step_of(grading=4))]
    assert [forecast(*earlier, max_staleness=each).round_seconds("training") for each in (0, 1)] == pytest.approx(
        [9, 5.5]
    )


@pytest.mark.long_on("postgres")
def test_a_jobs_estimate_follows_it_to_other_gpus_and_calibrates_only_jobs_with_as_many(stage):
    settings = stage.platform.settings
    settings.training_pool_idle_seconds = 0
    client = stage.tenant()

    def admitted(gpus):
        settings.training_cpu_ranks = gpus
        job = stage.submit(client)
        stage.reconcile()
        admission = {"training_rows": 100, "modules": MODULES, "shape": SHAPE.model_dump()}
        stage.workload(job).post("result", json={"admission": admission}).raise_for_status()
        stage.reconcile()
        return job

    def take_step(job, step, seconds):
        stage.observe_seconds(job, seconds)
        work = step_of(sampling=seconds, learning=0).model_dump()
        event = {"key": f"metrics-{step}", "type": "metrics", "message": "m", "data": {"step": step}, "work": work}
        stage.workload(job).post("events", json=event).raise_for_status()
        stage.checkpoint(job, step).raise_for_status()
        estimate = stage.job(job).estimate
        return estimate["gpus"], estimate["training_seconds"], estimate["amount_micros"] / 100

    job = admitted(gpus=4)
    assert (stage.job(job).estimate["gpus"], stage.job(job).estimate["basis"]) == (4, "model_size")
    assert take_step(job, 1, seconds=2) == (4, 10 * 2 * 4, 80)
    assert stage.job(admitted(gpus=1)).estimate["basis"] == "model_size"
    stage.compute.stop(stage.replica(job).id)
    stage.reconcile()
    assert take_step(job, 2, seconds=5) == (1, 2 * 4 + 9 * 5, 53)
    assert "scaled from jobs on one" in stage.job(admitted(gpus=2)).estimate["notes"][0]
