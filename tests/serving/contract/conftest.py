"""Every test here runs on the embedded engine and on real vLLM, through the gateway and the stock `openai` client."""

from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.server import Server
from tests.support.tasks import MODEL

VLLM = Path(__file__).parents[3] / "infra/vllm-on-cpu"


@pytest.fixture(scope="package")
def entry(tmp_path_factory):
    """vLLM has no kernel for smaller heads."""
    built = tiny.build(tmp_path_factory.mktemp("model"), head_size=32)
    return built.model_copy(update={"context_length": 4096, "chat_template": tiny.TOOL_TEMPLATE})


def engine_param(name):
    """Return a fixture parameter that keeps an engine's tests in one pytest process, so that it starts once."""
    return pytest.param(name, marks=[pytest.mark.services, pytest.mark.xdist_group(name)])


@pytest.fixture(scope="package", params=[engine_param("embedded"), engine_param("vllm")])
def server(request, tmp_path_factory, entry):
    settings = {"engine": request.param, "vllm_command": VLLM, "cold_start_seconds": 500, "max_loaded_adapters": 2}
    with Server(tmp_path_factory.mktemp("data"), entry, **settings) as server:
        yield server


@pytest.fixture(scope="package")
def folders(tmp_path_factory, entry):
    options = [{}, {"r": 16, "lora_alpha": 32}, {"r": 1, "target_modules": ["q_proj", "v_proj"]}]
    return [tiny.save_adapter(entry, tmp_path_factory.mktemp("adapter"), n, **o) for n, o in enumerate(options)]


@pytest.fixture
def adapters(tenant, folders):
    return [tenant.sdk.adapters.upload(MODEL, folder).model for folder in folders]
