import io
import json

import numpy
import pytest
import safetensors.numpy

from tests.support.staged import CONFIG, MODULES, adapter_tensors
from tunery.core.blobs import FolderBlobStore
from tunery.schemas.base import InvalidInputError
from tunery.serving.adapter_check import check_adapter

GOOD = safetensors.numpy.save(adapter_tensors())
DOWN, UP = adapter_tensors()


@pytest.fixture
def check(tmp_path):
    def run(config, weights):
        store = FolderBlobStore(tmp_path)
        store.put("a/adapter_config.json", io.BytesIO(json.dumps({**CONFIG, **config}).encode()))
        store.put("a/adapter_model.safetensors", io.BytesIO(weights))
        return check_adapter(store, "a/", MODULES)

    return run


def test_a_fitting_adapter_passes(check):
    assert check({}, GOOD).r == 2


@pytest.mark.parametrize(
    ("config", "weights", "message"),
    [
        (
            {},
            safetensors.numpy.save(adapter_tensors("base_model.model.x.model.layers.0.mlp.up_proj")),
            "matches no layer",
        ),
        ({}, safetensors.numpy.save({DOWN: numpy.ones((2, 4), "f")}), "needs a tensor .*lora_B"),
        ({"r": 3}, GOOD, r"shape \(3, 4\)"),
        ({"r": 128}, GOOD, "r: "),
        ({"use_dora": True}, GOOD, "use_dora"),
        ({}, GOOD[:-4], "cut off"),
        ({}, b"\xff" * 20, "not a plain LoRA"),
        ({}, safetensors.numpy.save({}), "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_that_an_engine_would_mishandle_is_refused(check, config, weights, message):
    with pytest.raises(InvalidInputError, match=message):
        check(config, weights)
