"""Adapters on serving weights whose channels were rescaled. `tests/serving/test_quantised.py` has the same on vLLM."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import families, quantised
from tunery.engine.replica import rescaling
from tunery.engine.replica.rescaling import Rescaling
from tunery.schemas.models import ADAPTER_WEIGHTS, tensor_names
from tunery.weights import linear_modules


def updates(adapter, layers):
    tensors = load_file(adapter / ADAPTER_WEIGHTS)
    return {layer: tensors[up] @ tensors[down] for layer in layers for down, up in [tensor_names(layer)]}


@pytest.mark.parametrize("form", ["awq", "gptq", "compressed 4 bits", "compressed int8", "fp8 in blocks"])
def test_an_adapters_update_gets_the_factors_of_its_layers_weights(tmp_path, monkeypatch, form):
    monkeypatch.setattr(rescaling, "STRIP", 96)
    monkeypatch.setitem(quantised.FORMS, form, replace(quantised.FORMS[form], rescales=True))
    copies = quantised.build(tmp_path, form)
    source = Path(copies.original.source)
    adapter = families.save_adapter(copies.original, tmp_path / "adapter")
    before = updates(adapter, linear_modules(source))
    Rescaling(source, copies.quantised).apply(adapter)
    for layer, update in updates(adapter, before).items():
        expected = before[layer] * copies.factors.get(layer, 1)
        assert torch.dist(update, expected) < 0.03 * expected.norm(), layer


def test_an_adapter_is_left_alone_if_nothing_was_rescaled(tmp_path):
    copies = quantised.build(tmp_path, "compressed fp8")
    adapter = families.save_adapter(copies.original, tmp_path / "adapter")
    before = (adapter / ADAPTER_WEIGHTS).read_bytes()
    Rescaling(Path(copies.original.source), copies.quantised).apply(adapter)
    assert (adapter / ADAPTER_WEIGHTS).read_bytes() == before
