"""How workloads on one machine get GPUs. The processes are real, and the GPUs are only ids."""

import pytest
from pydantic import ValidationError

from tests.support.compute_contract import reaches
from tunery.core.compute import local_gpus, local_tools
from tunery.core.compute.local import LocalCompute
from tunery.core.compute.local_gpus import LocalGpus
from tunery.core.compute.types import Observation, Workload
from tunery.core.errors import StartupError
from tunery.core.settings import Settings
from tunery.schemas.cards import Card
from tunery.schemas.models import HARDWARE_PROFILES
from tunery.schemas.pool_layouts import PoolGpus

SAYS_ITS_GPUS = "import os; exit(repr(os.environ['CUDA_VISIBLE_DEVICES']))"
THREE = LocalGpus(["4", "5", "7"])


def workload(name, gpus=1):
    hardware = HARDWARE_PROFILES["gpu" if gpus else "cpu"]
    return Workload(name, ["-c", SAYS_ITS_GPUS], {}, hardware, gpus=PoolGpus(per_node=gpus or 1))


def given_to(compute, name):
    return reaches(compute, name, "exited").output.strip("'")


@pytest.fixture
def two_cards(monkeypatch, tmp_path):
    card = Card(name="A card", driver="580", total_bytes=80 * 10**9, free_bytes=0, generation=9, count=2)
    for module in (local_gpus, local_tools):
        monkeypatch.setattr(module, "first_card", lambda: card)
    monkeypatch.setattr(local_tools, "NVIDIA_DEVICE", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_workloads_get_gpus_of_their_own_and_wait_for_one_that_an_earlier_server_gave_out(tmp_path):
    earlier = LocalCompute(tmp_path, gpus=THREE)
    earlier.start(workload("learner-1", 2))
    earlier.start(workload("engine-1"))
    assert (given_to(earlier, "learner-1"), given_to(earlier, "engine-1")) == ("4,5", "7")
    compute = LocalCompute(tmp_path, gpus=THREE)
    for each in (workload("merge-1"), workload("merge-1"), workload("merge-2"), workload("train-1", 0)):
        compute.start(each)
    assert given_to(compute, "train-1") == ""
    assert compute.observe("merge-1") == Observation("pending", "a free GPU", "queued")
    compute.stop("merge-1")
    compute.stop("engine-1")
    assert given_to(compute, "merge-2") == "7"
    assert compute.observe("merge-1").state == "absent"
    compute.close()


def fail_to_launch(*_, **__):
    raise OSError("No space left on device")


def test_a_workload_whose_launch_failed_does_not_wait_for_its_own_gpu(tmp_path, monkeypatch):
    compute = LocalCompute(tmp_path, gpus=LocalGpus(["0"]))
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(compute, "_launch", fail_to_launch)
        compute.start(workload("engine-1"))
    compute.start(workload("engine-1"))
    assert compute.observe("engine-1").state != "pending"
    compute.close()


def test_a_workload_that_cannot_be_launched_keeps_no_other_from_being_stopped(tmp_path, monkeypatch):
    compute = LocalCompute(tmp_path, gpus=LocalGpus(["0"]))
    for each in (workload("engine-1"), workload("engine-2"), workload("train-1", 0)):
        compute.start(each)
    monkeypatch.setattr(compute, "_launch", fail_to_launch)
    compute.stop("engine-1")
    compute.stop("train-1")
    assert compute.names() == {"engine-2"}
    compute.close()


@pytest.mark.parametrize(
    ("waiting", "held", "assigned"),
    [
        ({"learner-1": 2, "merge-1": 1}, [], {"learner-1": ["4", "5"], "merge-1": ["7"]}),
        ({"learner-1": 2, "merge-1": 1}, ["4", "7"], {}),
        ({"learner-1": 2, "engine-1": 1}, ["4", "7"], {"engine-1": ["5"]}),
        ({"learner-1": 8}, [], {"learner-1": ["4", "5", "7"]}),  # it then reports that it has too few
    ],
)
def test_engines_go_first_and_nothing_else_overtakes(waiting, held, assigned):
    assert THREE.assign([workload(*each) for each in waiting.items()], held) == assigned


def test_workloads_that_are_given_less_memory_share_the_emptiest_gpu(two_cards, monkeypatch):
    assert LocalGpus.find(80 * 10**9) == LocalGpus.find(200 * 10**9) == LocalGpus(["0", "1"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,2")
    gpus = LocalGpus.find(30 * 10**9)
    assigned = gpus.assign([workload(f"engine-{number}") for number in range(5)], ["6"])
    assert list(assigned.values()) == [["2"], ["6"], ["2"]]


def test_the_server_does_not_start_with_more_gpus_for_training_than_it_can_see(two_cards):
    assert local_tools.with_local_tools(Settings(training_gpus=2)).gpu_memory == 80 * 10**9
    with pytest.raises(StartupError, match="TUNERY_TRAINING_GPUS is 4, and the server can see only 2"):
        local_tools.with_local_tools(Settings(training_gpus=4))


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"sampler_gpus": 1}, "below TUNERY_TRAINING_GPUS"),
        ({"training_gpus": 8, "training_cpu_ranks": 2, "sampler_gpus": 4}, "below TUNERY_TRAINING_GPUS"),
        ({"training_gpus": 8, "sampler_replicas": 2}, "a multiple of it"),
        ({"training_gpus": 8, "sampler_gpus": 3, "sampler_replicas": 2}, "a multiple of it"),
    ],
)
def test_gpus_that_cannot_be_divided_as_asked_are_refused(settings, problem):
    with pytest.raises(ValidationError, match=problem):
        Settings(**settings)
