import io
import json

import numpy
import pytest
import safetensors.numpy

from tests.support.staged import CONFIG, MODULES, adapter_tensors
from tunery.adapter_files.validation import check_adapter
from tunery.schemas.base import InvalidInputError

GOOD = safetensors.numpy.save(adapter_tensors())
DOWN, UP = adapter_tensors()


def check(config, weights):
    files = {"adapter_config.json": json.dumps({**CONFIG, **config}).encode(), "adapter_model.safetensors": weights}
    return check_adapter({name: io.BytesIO(content) for name, content in files.items()}, MODULES)


def test_a_fitting_adapter_passes():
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
        ({"r": 257}, GOOD, "r: "),
        ({"r": "2"}, GOOD, "r: "),
        ({"lora_alpha": "2"}, GOOD, "lora_alpha: "),
        ({"target_modules": ["p_proj"]}, GOOD, "target_modules leave out"),
        ({"note": " " * 5_000_000}, GOOD, "larger than 4 MB"),
        ({}, safetensors.numpy.save({**adapter_tensors(), UP: numpy.full((6, 2), numpy.inf, "e")}), "NaN or infinity"),
        ({}, safetensors.numpy.save(adapter_tensors(), {"a": "1"}).replace(b'"1"', b"111"), "not safetensors"),
        ({"use_dora": True}, GOOD, "use_dora"),
        ({"rank_pattern": {"up_proj": 1}}, GOOD, "rank_pattern is not supported"),
        ({"init_lora_weights": "pissa"}, GOOD, "init_lora_weights"),
        ({}, GOOD[:-4], "cut off"),
        ({}, b"\xff" * 20, "not safetensors"),
        ({}, safetensors.numpy.save({}), "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_that_an_engine_would_mishandle_is_refused(config, weights, message):
    with pytest.raises(InvalidInputError, match=message):
        check(config, weights)
