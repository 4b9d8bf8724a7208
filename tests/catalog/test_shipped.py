"""The models that every installation starts with, and the pinning of those that come without a commit."""

import shutil
import threading

import pytest

from tests.support.server import eventually
from tunery.catalog import capacity, downloads
from tunery.catalog import service as catalog
from tunery.catalog.availability import require_runnable
from tunery.catalog.shipped import CONFIRMED_COMMITS, DIMENSIONS, SHIPPED, UNPINNED
from tunery.catalog.shipped_sizes import CONFIGS
from tunery.core.errors import ApiError
from tunery.memory.budget import DoesNotFitError
from tunery.operations.base_models import add_base_model, retire_base_model
from tunery.schemas.catalog import BaseModelRequest
from tunery.schemas.model_trials import TrialReport

LLAMA = "meta-llama/Llama-3.2-3B-Instruct"
COMMIT = "c" * 40


@pytest.mark.parametrize(
    ("source", "billions"),
    [
        ("Qwen/Qwen3-0.6B", 0.596),
        ("Qwen/Qwen3-1.7B", 1.72),
        ("Qwen/Qwen3-4B", 4.02),
        ("Qwen/Qwen3-8B", 8.19),
        (LLAMA, 3.21),
        ("meta-llama/Llama-3.1-8B-Instruct", 8.03),
        ("microsoft/Phi-4-mini-instruct", 3.84),
        ("microsoft/phi-4", 14.66),
        ("HuggingFaceTB/SmolLM3-3B", 3.075),
        ("openai/gpt-oss-20b", 20.91),
    ],
)
def test_the_shipped_sizes_add_up_to_the_published_number_of_weights(source, billions):
    assert DIMENSIONS[source].weights == pytest.approx(billions * 1e9, rel=0.002)


@pytest.mark.parametrize("source", CONFIGS)
def test_the_planned_weights_are_those_that_transformers_would_make(source):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**CONFIGS[source], pad_token_id=0)
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    assert DIMENSIONS[source].weights == pytest.approx(network.num_parameters(), rel=0.002)


def test_every_shipped_model_has_its_sizes():
    assert {entry.source for entry in SHIPPED} == set(DIMENSIONS)


class Hub:
    """Stands in for the download of a gated model. It gives a tiny model once `ready` is set."""

    def __init__(self, folder):
        self.folder = folder
        self.ready = threading.Event()
        self.asked = []

    def __call__(self, repository, revision, *_):
        self.asked.append((repository, revision))
        assert self.ready.wait(60)
        if not self.folder.exists():
            raise OSError("the network is down")
        return self.folder


@pytest.fixture
def hub(monkeypatch, tmp_path, family_entry, platform):
    hub = Hub(shutil.copytree(family_entry("qwen3").source, tmp_path / COMMIT))
    monkeypatch.setattr("tunery.catalog.sources.hub_folder", hub)
    monkeypatch.setattr(downloads, "_retry_at", {})
    monkeypatch.setattr(catalog, "require_hardware", lambda *_: None)  # this machine has no GPU
    platform.settings.reconcile = False  # which spares these tests the trial
    yield hub
    hub.ready.set()


def stored(platform, name):
    with platform.db.read() as session:
        (row,) = catalog.revisions(session, name)
    return catalog.entry_of(row)


def refusal(platform, name):
    try:
        require_runnable(platform, stored(platform, name))
    except ApiError as error:
        return error.message
    return None


def test_the_first_use_downloads_a_model_once_and_pins_it_with_what_its_files_say(platform, hub):
    before = stored(platform, LLAMA)
    assert {refusal(platform, LLAMA) for _ in range(3)} == {f"{LLAMA} is being downloaded. Try again shortly."}
    hub.ready.set()
    eventually(lambda: not refusal(platform, LLAMA))
    pinned = stored(platform, LLAMA)
    assert (pinned.revision, pinned.tool_parser, pinned.thinking) == (COMMIT, "hermes", "optional")
    assert (pinned.prices, pinned.hardware_profile) == (before.prices, "gpu")
    assert set(hub.asked) == {(LLAMA, None), (LLAMA, COMMIT)}  # the weights come from the commit that was found
    catalog.seed(platform)
    assert stored(platform, LLAMA) == pinned
    assert capacity.dimensions(platform.settings, pinned) == DIMENSIONS[LLAMA]  # its files are not in the cache


def test_a_model_that_fails_its_trial_is_not_pinned_and_its_weights_are_not_downloaded(platform, hub, monkeypatch):
    platform.settings.reconcile = True
    monkeypatch.setattr("tunery.catalog.trial._run", lambda *_: TrialReport(outcome="failed", reason="is staged"))
    hub.ready.set()
    eventually(lambda: "could not be downloaded" in refusal(platform, LLAMA))
    assert (stored(platform, LLAMA).revision, hub.asked) == (None, [(LLAMA, None)])


def test_gpt_oss_is_planned_as_it_is_published_and_stored_as_the_previous_release_reads_it(platform):
    settings = platform.settings.model_copy(update={"gpu_memory": 22 * 2**30, "engine": "vllm"})
    assert capacity.plan_replica(settings, stored(platform, "openai/gpt-oss-20b"), shared=True).adapter_slots
    with platform.db.read() as session:
        assert len({frozenset(catalog.latest(session, entry.id).entry) for entry in SHIPPED}) == 1


def test_a_confirmed_commit_is_the_one_that_is_downloaded(platform, hub):
    ((name, commit),) = CONFIRMED_COMMITS.items()
    hub.ready.set()
    eventually(lambda: not refusal(platform, name))
    assert hub.asked[0] == (name, commit)


def test_a_failed_download_pins_nothing_and_is_not_repeated_at_once(platform, hub):
    shutil.rmtree(hub.folder)
    hub.ready.set()
    eventually(lambda: "could not be downloaded" in refusal(platform, LLAMA))
    assert "could not be downloaded" in refusal(platform, LLAMA)
    assert (stored(platform, LLAMA).revision, len(hub.asked)) == (None, 1)


def test_a_model_that_is_retired_or_too_large_is_not_downloaded(platform, hub):
    retire_base_model(platform, LLAMA)
    eventually(lambda: "could not be downloaded" in refusal(platform, LLAMA))
    platform.settings.gpu_memory = 16 * 2**30
    with pytest.raises(DoesNotFitError):
        require_runnable(platform, stored(platform, "microsoft/phi-4"))
    assert not hub.asked


def test_a_model_that_is_retired_during_its_first_download_stays_retired(platform, hub):
    refusal(platform, LLAMA)
    eventually(lambda: hub.asked)
    retire_base_model(platform, LLAMA)
    hub.ready.set()
    eventually(lambda: set(downloads._retry_at.values()) == {0})  # the download has ended
    assert [entry.status for entry in catalog.list_entries(platform).data if entry.id == LLAMA] == ["retired"]


def test_the_operator_gets_the_confirmed_commit_too(platform, hub):
    ((name, commit),) = CONFIRMED_COMMITS.items()
    hub.ready.set()
    add_base_model(platform, BaseModelRequest(source=name, skip_trial=True))
    assert hub.asked[0] == (name, commit)


@pytest.mark.parametrize(("gpu_refusal", "profile"), [(None, "gpu"), ("it needs a GPU", "cpu")])
def test_an_unpinned_model_is_added_for_the_hardware_that_there_is(platform, hub, monkeypatch, gpu_refusal, profile):
    monkeypatch.setattr(platform.compute, "refusal", lambda _: gpu_refusal)
    hub.ready.set()
    assert add_base_model(platform, BaseModelRequest(source=LLAMA, skip_trial=True)).hardware_profile == profile


def test_the_operator_may_add_an_unpinned_model_with_any_options(platform, hub):
    hub.ready.set()
    request = BaseModelRequest(source=LLAMA, hardware_profile="cpu", context_length=512, skip_trial=True)
    added = add_base_model(platform, request)
    assert (added.revision, added.hardware_profile, stored(platform, LLAMA).context_length) == (COMMIT, "cpu", 512)
    with pytest.raises(ApiError, match="different entry"):
        add_base_model(platform, BaseModelRequest(source=LLAMA, context_length=256, skip_trial=True))


def test_unpinned_models_are_listed_with_tools(tenant):
    listed = {model.id: model for model in tenant.sdk.models.list()}
    assert all(listed[entry.id].tools for entry in UNPINNED)
