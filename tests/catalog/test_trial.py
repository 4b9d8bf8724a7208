"""The trial as the operator meets it: through the API, with a real workload unless a fault is staged."""

import json
import shutil
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from tests.support import real_sizes, tiny
from tests.support.server import ADMIN_KEY, Server, eventually
from tunery import APIError
from tunery.catalog import trial
from tunery.catalog.adding import add_base_model
from tunery.core.compute.kubernetes import manifests
from tunery.core.compute.kubernetes.config import Cluster
from tunery.core.compute.types import Observation
from tunery.core.errors import ApiError, OutageError
from tunery.operations.cleanup import stop_orphans
from tunery.schemas.catalog import BaseModelRequest
from tunery.schemas.model_trials import ModelTrial, TrialReport

PASSED = Observation("exited", output="a warning\n" + TrialReport(outcome="passed").model_dump_json())


def trials_of(server):
    return [*server.folder.glob("workloads/trial-*"), *server.folder.glob("models/partial-*")]


@pytest.mark.services
def test_an_unlisted_family_that_passes_is_accepted_with_a_warning_and_answers(server, tenant, tmp_path):
    folder = tiny.build(tmp_path, "olmo2").source
    entry = server.operator.models.add(folder, id="test/olmo", tenant=tenant.id)
    assert entry.warnings == ["olmo2 is not a listed family, so Tunery is not tested with it."]
    assert not trials_of(server) and not tenant.sdk.usage.get().data
    assert tenant.sdk.chat("test/olmo", "hi", max_tokens=1).usage.completion_tokens == 1


def test_a_model_that_fails_is_refused_by_name_and_reason_and_leaves_nothing(server, tiny_entry, tmp_path):
    folder = shutil.copytree(tiny_entry.source, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "acme", "auto_map": {"AutoConfig": "a.B"}}))
    before = set((server.folder / "models").iterdir())
    with pytest.raises(APIError, match=rf"{folder} \(acme\) needs the Python code that comes with it") as refusal:
        server.operator.models.add(str(folder), id="test/remote")
    assert (refusal.value.status, refusal.value.code) == (400, "model_not_supported")
    assert set((server.folder / "models").iterdir()) == before and not trials_of(server)
    assert "test/remote" not in [entry.id for entry in server.operator.models.catalog()]


def test_files_whose_names_differ_from_the_trained_layers_are_refused(server, tiny_entry, tmp_path):
    weights = shutil.copytree(tiny_entry.source, tmp_path / "model") / "model.safetensors"
    save_file({name.replace("up_proj", "w3"): tensor for name, tensor in load_file(weights).items()}, weights)
    with pytest.raises(APIError, match=r"\(llama\) has no weights named model.layers.\*.mlp.up_proj"):
        server.operator.models.add(str(weights.parent), id="test/renamed")


def test_a_trial_ends_and_is_cleared_away_when_the_client_leaves(server, tenant, tiny_entry):
    body = {"source": tiny_entry.source, "id": "test/left", "tenant": tenant.id}
    with server.unanswered(ADMIN_KEY, "/v1/admin/models", body):
        eventually(lambda: trials_of(server))
    eventually(lambda: "test/left" in [model.id for model in tenant.sdk.models.list()])
    eventually(lambda: not trials_of(server))


@pytest.mark.services
@pytest.mark.long
def test_a_trial_outlives_neither_its_work_nor_a_killed_server(tmp_path, tiny_entry):
    with Server(tmp_path, fork_workloads=False) as server:
        with server.unanswered(ADMIN_KEY, "/v1/admin/models", {"source": tiny_entry.source, "id": "a"}):
            eventually(lambda: server.workloads("tunery.runner.trial"))
        server.stop(9)
        eventually(lambda: not server.workloads(), 200)
        server.start()
        assert not server.operator.models.add(tiny_entry.source, id="a").warnings
    assert not list(tmp_path.glob("workloads/*"))


class Staged:
    """Adds models on the stage, where each trial is recorded and then seen as `observation` says."""

    def __init__(self, stage, monkeypatch, source):
        self.observation = PASSED
        self.trials = []
        self.platform = stage.platform
        self.source = source
        start = stage.compute.start

        def start_trial(workload):
            if isinstance(self.observation, Exception):
                raise self.observation
            start(workload)
            stage.compute.states[workload.name] = self.observation
            self.trials.append(ModelTrial.model_validate_json(Path(workload.arguments[-1]).read_bytes()))

        monkeypatch.setattr(stage.compute, "start", start_trial)

    def add(self, **fields):
        return add_base_model(self.platform, BaseModelRequest(**{"source": self.source, "id": "a"} | fields), None)


@pytest.fixture
def staged(stage, monkeypatch, tiny_entry):
    return Staged(stage, monkeypatch, tiny_entry.source)


@pytest.fixture
def database_url(_sqlite_template, tmp_path):
    return f"sqlite:///{shutil.copy(_sqlite_template, tmp_path)}"


@pytest.mark.parametrize(
    ("observation", "reason"),
    [
        (Observation("pending", "a suitable machine", "unschedulable"), "still waiting for a suitable machine"),
        (Observation("running"), "did not end in time"),
        (Observation("exited", "it ran out of memory, with a limit of 1Gi", "out_of_memory"), "with a limit of 1Gi"),
        (Observation("preempted"), "was removed"),
        (OutageError("The cluster cannot be reached."), "cannot be reached"),
    ],
)
def test_a_trial_that_cannot_run_blames_the_installation_and_can_be_skipped(staged, monkeypatch, observation, reason):
    monkeypatch.setattr(trial, "WAIT_SECONDS", 0)
    monkeypatch.setattr(trial, "RUN_SECONDS", 0)
    staged.observation = observation
    with pytest.raises(
        ApiError, match=rf"a could not be tried: .*{reason}.*nothing about the model.*--skip-trial"
    ) as e:
        staged.add()
    assert (e.value.status, e.value.code, staged.platform.compute.names()) == (503, "trial_inconclusive", set())
    assert "was added untried" in staged.add(skip_trial=True).warnings[0]


def test_a_model_is_tried_again_only_if_it_would_run_differently(staged):
    staged.add()
    staged.add()
    staged.add(prices={"input_tokens": 1}, replace=True)
    assert len(staged.trials) == 1
    staged.add(precision="bfloat16", chat_template=tiny.TOOL_TEMPLATE, replace=True)
    assert [(each.precision, each.chat_template) for each in staged.trials[1:]] == [("bfloat16", tiny.TOOL_TEMPLATE)]


@pytest.mark.parametrize(
    ("settings", "precision", "asks_vllm", "embedded_serves"),
    [
        ({}, "bfloat16", False, True),
        ({"engine": "vllm"}, "bfloat16", True, False),
        ({"engine": "vllm"}, "float32", False, True),
        ({"rollouts": "vllm"}, "bfloat16", True, True),
    ],
)
def test_vllm_is_asked_wherever_it_would_apply_adapters(staged, settings, precision, asks_vllm, embedded_serves):
    vars(staged.platform.settings).update(settings)
    staged.add(hardware_profile="gpu", precision=precision)
    assert (bool(staged.trials[0].vllm_command), staged.trials[0].embedded_serves) == (asks_vllm, embedded_serves)


def test_linear_attention_on_a_cpus_vllm_is_refused_in_any_precision_but_bfloat16(staged, family_entry):
    staged.platform.settings.engine = "vllm"
    source = family_entry("qwen3.5").source
    with pytest.raises(ApiError, match="only with --precision bfloat16"):
        staged.add(source=source)
    assert staged.add(source=source, precision="bfloat16").precision == "bfloat16"


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "t5", "is_encoder_decoder": True}, r"\(t5\) is an encoder-decoder model"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "is a BertForMaskedLM, which does not write"),
        ({"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}, "does not write text"),
    ],
)
def test_a_model_for_another_task_is_refused_from_its_configuration_alone(staged, tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=reason):
        staged.add(source=str(tmp_path), skip_trial=True)


def test_a_hub_model_that_fails_is_refused_before_its_weights_are_downloaded(staged, monkeypatch, tmp_path):
    asked = []
    (tmp_path / "commit").mkdir()
    folder = real_sizes.write_listed(tmp_path / "commit", "qwen3")
    monkeypatch.setattr("tunery.catalog.sources.hub_folder", lambda _, __, suffixes: asked.extend(suffixes) or folder)
    staged.observation = Observation("exited", output=TrialReport(outcome="failed", reason="fails").model_dump_json())
    with pytest.raises(ApiError, match=r"acme/large \(qwen3\) fails"):
        staged.add(source="acme/large")
    assert "json" in asked and "safetensors" not in asked


def test_a_dead_servers_trial_is_stopped_once_its_time_is_up_and_no_sooner(staged, stage, monkeypatch):
    staged.add()
    (name,) = stage.compute.starts
    stage.compute.states[name] = PASSED
    stop_orphans(stage.platform)
    assert stage.compute.names() == {name}
    later = time.time() + trial.WAIT_SECONDS + trial.RUN_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    stop_orphans(stage.platform)
    assert not stage.compute.names()


def test_on_a_cluster_a_gpu_models_trial_is_a_utility_job_with_the_cache_and_no_gpu(staged, stage):
    staged.add(hardware_profile="gpu")
    (workload,) = stage.compute.workloads.values()
    placements = {"gpu": {"gpus": 1}, "utility": {"memory": "3Gi"}}
    cluster = Cluster(namespace="a", installation="a", image="a", modelCacheClaim="a", placements=placements)
    job = manifests.manifest(cluster, workload, 1)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert (job["kind"], container["resources"]["limits"]) == ("Job", {"memory": "3Gi"}) and len(workload.name) < 58
    assert {"name": "models", "mountPath": "/models", "readOnly": True} in container["volumeMounts"]
