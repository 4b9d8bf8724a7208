"""The workloads that the doctor runs, and what it says when they fail."""

import pytest

from tests.support.gpu_commands import card
from tunery.core.compute import local, local_tools
from tunery.core.compute.kubernetes import manifests
from tunery.core.compute.kubernetes.config import Cluster
from tunery.core.compute.types import Observation
from tunery.core.errors import StartupError
from tunery.core.settings import Settings
from tunery.operations import doctor_workloads
from tunery.operations.doctor_workloads import (
    check_declared_memory,
    check_gpu_count,
    explain_missing_report,
    run_workload_checks,
)
from tunery.runner.doctor_check import explain_failure


@pytest.mark.long
def test_a_missing_vllm_and_a_gpu_that_torch_cannot_see_each_say_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "NVIDIA_DEVICE", tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    settings = Settings(data_dir=tmp_path, engine="vllm", vllm_command="absent")
    checks = {check.name: check for check in run_workload_checks(settings, 60, print)}
    assert [name for name, check in checks.items() if check.passed] == ["CPU: sandbox", "CPU: training", "GPU: sandbox"]
    assert "tunery install-vllm" in checks["CPU: vLLM"].detail and "CUDA" in checks["GPU: driver"].detail
    assert not list(tmp_path.iterdir())


def test_each_different_pod_of_a_cluster_is_examined_as_a_job_that_preempts_nothing():
    large = {"gpus": 2, "training": {"gpus": 8, "nodes": 2}}
    placements = {"gpu": {"gpus": 1}, "large": large, "cpu": {}, "utility": {"training": {"cpu": 3}}}
    roles = {role: {"priorityClassName": role} for role in ("training", "serving")}
    cluster = Cluster(
        namespace="a", installation="a", image="a", modelCacheClaim="a", placements=placements, roles=roles
    )
    settings = Settings(engine="vllm", cpu_engine="embedded").model_copy(update={"kubernetes": cluster})
    started = []
    cores = []

    class Recorder:
        def start(self, workload):
            pod = (job := manifests.manifest(cluster, workload, 1))["spec"]["template"]["spec"]
            assert job["kind"] == "Job" and "parallelism" not in job["spec"]
            assert pod.get("priorityClassName") != "serving"
            gpus = pod["containers"][0]["resources"]["limits"].get("nvidia.com/gpu")
            cores.append(pod["containers"][0]["resources"]["requests"]["cpu"])
            started.append((gpus, workload.hardware.device, '"engine":"vllm"' in workload.arguments[-1]))

        def observe(self, name):
            return Observation("absent")

        def stop(self, name):
            pass

    for target in doctor_workloads._cluster_targets(cluster):
        assert not next(doctor_workloads._check_target(settings, Recorder(), target, 1)).passed
    assert started == [("1", "cuda", True), ("8", "cuda", True), ("2", "cuda", True), *[(None, "cpu", False)] * 3]
    assert [float(each) for each in cores[-2:]] == [1, 3]


@pytest.mark.parametrize(
    ("observation", "advice"),
    [
        (Observation("pending", "a machine with a free GPU", "unschedulable"), "free GPU. Compare the placement's"),
        (Observation("pending", "its container image, which cannot be pulled", "image_pull"), "images.pullSecrets"),
        (Observation("exited", "it ran out of memory", "out_of_memory"), "Raise the placement's memory"),
        (Observation("exited", "it exited: No module named tunery.runner.doctor_check"), "this release's"),
    ],
)
def test_a_workload_that_gives_no_report_is_explained(observation, advice):
    assert advice in explain_missing_report(observation, 60)


@pytest.mark.parametrize(
    ("declared", "passed"), [("24G", True), ("24Gi", True), ("20Gi", True), ("40G", False), (None, False)]
)
def test_a_placements_gpu_memory_is_held_to_the_card(declared, passed):
    check = check_declared_memory("Placement large", "large", declared, card(22))
    assert check.passed == passed != ("Set placements.large.gpuMemory to 22528Mi" in check.detail)


@pytest.mark.parametrize(("found", "passed"), [(8, True), (4, False)])
def test_a_workload_must_find_all_its_gpus(found, passed):
    check = check_gpu_count("GPU", 8, card(22).model_copy(update={"count": found}), on_cluster=False)
    assert check.passed == passed != ("Only 4 of 8 found. Lower TUNERY_TRAINING_GPUS" in check.detail)


def test_an_engines_first_error_is_given_with_its_remedy():
    output = "WARNING ImportError: a\n(Core) RuntimeError: Failed to find C compiler.\nOSError: Core failed"
    assert explain_failure(output, "It exited.") == (
        "It exited. RuntimeError: Failed to find C compiler. Install gcc and Python's headers, which Triton needs."
    )


def test_vllm_is_found_in_its_own_environment_which_serves_no_cpu_model(tmp_path, monkeypatch):
    monkeypatch.setattr(local_tools, "VLLM_FOLDER", tmp_path)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(StartupError, match="Run `tunery install-vllm`"):
        local_tools.with_local_tools(Settings(engine="vllm"))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/vllm").touch(0o755)
    settings = local_tools.with_local_tools(Settings(engine="vllm"))
    assert settings.vllm_command == str(tmp_path / "bin/vllm")
    assert [settings.engine_on(device) for device in ("cuda", "cpu")] == ["vllm", "embedded"]
