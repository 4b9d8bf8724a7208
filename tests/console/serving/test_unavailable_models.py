"""The console does not offer a model that the installation cannot run."""

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tunery.core.compute.local import NVIDIA_DEVICE

pytestmark = [
    pytest.mark.services,
    pytest.mark.skipif(NVIDIA_DEVICE.exists(), reason="needs a machine without a GPU"),
]


def test_a_model_that_needs_a_gpu_is_explained_and_cannot_be_chosen(console, tenant):
    tenant.sdk.aliases.set("live", tasks.MODEL)  # the API lists it after the models that need a GPU
    console.sign_in(tenant.key)
    console.open("models", "Models")
    console.shows("Qwen/Qwen3-8B cannot run: it needs a GPU")
    console.fits()
    for path, title, label, verb in [
        ("jobs/new", "New job", "Start from", "trained"),
        ("playground", "Playground", "Base model", "served"),
        ("aliases", "Aliases", "Model", "served"),
        ("evaluations", "Evaluations", "Baseline", "served"),
        ("keys", "Keys", "Model", "served"),
    ]:
        console.open(path, title)
        option = console.field(label).locator("option[value='Qwen/Qwen3-8B']")
        expect(option).to_have_attribute("disabled", "")
        expect(option).to_contain_text(f"cannot be {verb} here")
        assert console.field(label).input_value() != "Qwen/Qwen3-8B"
        expect(console.field(label).locator("option[disabled] + option:not([disabled])")).to_have_count(0)
    console.open("deployments", "Deployments")
