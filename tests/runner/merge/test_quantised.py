"""Merging into a base model that is published only quantised."""

import json

import pytest
import torch
from peft import PeftModel

from tests.runner.merge.test_merge import Files
from tests.support import families, quantised
from tunery.catalog.quantised import read_quantisation
from tunery.engine.model import load_model
from tunery.runner.merge.workload import merge
from tunery.schemas.attempts import MergeSpec


@pytest.mark.parametrize(
    ("form", "precision", "stays_quantised"),
    [("fp8 by tensor", "float32", False), ("mxfp4", "bfloat16", True), ("mxfp4", "float32", False)],
)
def test_the_merged_model_is_pefts_merge_into_the_dequantised_weights(
    tmp_path, monkeypatch, form, precision, stays_quantised
):
    monkeypatch.chdir(tmp_path)
    copies = quantised.build(tmp_path, form)
    changes = {"source": str(copies.quantised), "quantisation": read_quantisation(copies.quantised)}
    entry = copies.original.model_copy(update=changes).in_precision(precision)
    adapter = families.save_adapter(copies.original, tmp_path / "in")
    assert merge(
        Files(adapter), MergeSpec(base_model=entry, precisions=[precision], thinking=False, prompts=None)
    ).merge

    outputs = tmp_path / "outputs"
    assert ("quantization_config" in json.loads((outputs / "config.json").read_text())) == stays_quantised
    assert read_quantisation(outputs) == entry.merged(precision).quantisation  # which is what the memory plan counts
    expected = PeftModel.from_pretrained(families.stock_network(copies.twin), adapter).merge_and_unload()
    if stays_quantised:
        merged = load_model(entry.model_copy(update={"source": str(outputs)})).network
    else:
        merged, report = type(expected).from_pretrained(outputs, output_loading_info=True)
        assert not any(report.values())
    torch.testing.assert_close(merged.state_dict(), expected.to(merged.dtype).state_dict())
