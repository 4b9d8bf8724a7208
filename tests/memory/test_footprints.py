"""The arithmetic against peaks measured on the CPU, at shapes where different terms dominate."""

from dataclasses import replace

import pytest

from benchmarks.families import shapes
from benchmarks.gpu_check import ours
from benchmarks.gpu_check.case import Case
from tunery.memory.budget import Capacity
from tunery.memory.demand import TrainingDemand
from tunery.memory.dimensions import Dimensions
from tunery.memory.footprints import GIB, PROCESS_BYTES, USABLE_SHARE
from tunery.memory.training import plan_training

pytestmark = pytest.mark.services

QWEN = Dimensions(3, 64, 224, heads=4, key_heads=1, head_size=16, vocabulary=1024, tied=True, model_type="qwen3")
LLAMA = replace(QWEN, key_heads=4, tied=False, model_type="llama")
HEAVY = replace(QWEN, layers=2, hidden=256, inner=768, head_size=64, vocabulary=16_384, tied=False)


def near(outcome):
    return outcome.predicted == pytest.approx(outcome.peak, rel=0.15)


def with_room_for(case, tokens):
    """The case on a machine that has a tenth more than one sequence of so many tokens needs."""
    demand = TrainingDemand(case.entry, case.model, case.settings, "reinforcement", tokens - case.answer_tokens)
    low, high = 0, GIB
    while high - low > 1000:
        middle = (low + high) // 2
        try:
            plan_training(demand, Capacity(int((middle + PROCESS_BYTES["cpu"]) / USABLE_SHARE)))
            high = middle
        except ValueError:
            low = middle
    return replace(case, capacity=Capacity(int((1.1 * high + PROCESS_BYTES["cpu"]) / USABLE_SHARE))), 1.1 * high


@pytest.mark.parametrize(
    ("model", "precision", "prompts", "prompt_tokens", "answer_tokens"),
    [
        (QWEN, "float32", 2, 700, 6),
        # These answers end soon after the engine has enlarged its KV cache, which is the moment that is predicted.
        (LLAMA, "float32", 1, 20, 70),
        (HEAVY, "float32", 2, 40, 6),
        (QWEN, "bfloat16", 2, 200, 12),
        (HEAVY, "bfloat16", 1, 24, 4),
    ],
    ids=["long prompts", "long answers", "heavy weights", "16 bits", "heavy weights in 16 bits"],
)
def test_each_prediction_is_within_15_percent_of_its_peak(
    tmp_path, model, precision, prompts, prompt_tokens, answer_tokens
):
    case = Case(
        tmp_path, model, "cpu", precision, Capacity(8 * GIB), prompts, prompt_tokens, answer_tokens, timed=False
    ).write()
    sampler, learner = ours.train(case)
    outcomes = {"sampler": sampler, "learner": learner, "engine": ours.serve(case), "merge": ours.merge_adapter(case)}
    assert {name: each.predicted / each.peak for name, each in outcomes.items() if not near(each)} == {}


@pytest.mark.long
@pytest.mark.parametrize(("precision", "recomputes"), [("float32", False), ("bfloat16", True)])
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gemma4-moe", "qwen3-moe", "qwen3.5", "gpt-oss", "phi4-mini"])
def test_each_familys_training_is_within_15_percent_of_its_peak(tmp_path, monkeypatch, family, precision, recomputes):
    # With fewer experts, their weights do not hide the activations.
    for name in shapes.SHAPES[family].fixed.keys() & {"num_experts", "num_local_experts"}:
        monkeypatch.setitem(shapes.SHAPES[family].fixed, name, 12)
    case = Case.of_family(tmp_path, family, 256, "cpu", precision, Capacity(8 * GIB), 1, 300, 4, timed=False).write()
    hardware = case.plan.hardware.model_copy(update={"activation_checkpointing": recomputes, "recompute_above": 0})
    case.plan = replace(case.plan, hardware=hardware)
    assert [each.predicted / each.peak for each in ours.train(case) if not near(each)] == []


@pytest.mark.long
@pytest.mark.parametrize(("precision", "bits"), [("float32", 8), ("bfloat16", 4)])
@pytest.mark.parametrize("family", ["qwen3", "gpt-oss"])
def test_training_in_fewer_bits_is_predicted_closely_or_a_little_high(tmp_path, family, precision, bits):
    sizes = (Capacity(8 * GIB), 1, 40, 4)
    case = Case.of_family(tmp_path, family, 256, "cpu", precision, *sizes, timed=False, base_bits=bits).write()
    # The plan adds a module's expanded weights to the peak of the activations, although the two need not coincide.
    for outcome in ours.train(case):
        assert 0.9 < outcome.predicted / outcome.peak < 1.25


def test_with_little_memory_a_job_recomputes_and_splits_its_batches_and_stays_within_it(tmp_path):
    roomy = Case(tmp_path, replace(LLAMA, layers=8), "cpu", "float32", Capacity(8 * GIB), 2, 400, 4, 4, False).write()
    tight, room = with_room_for(roomy, 404)
    hardware = tight.plan.hardware
    assert hardware.recompute_above < 404 and hardware.sampling_tokens < 8 * 404
    sampler, learner = ours.train(tight)
    assert near(sampler) and near(learner)
    assert max(sampler.peak, learner.peak) <= tight.plan.peak_bytes <= room < ours.train(roomy)[1].peak
