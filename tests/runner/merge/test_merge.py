"""Rounding must not erase an update unnoticed."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tunery.runner.merge.check import ReferenceLogprobs
from tunery.runner.merge.workload import merge
from tunery.schemas.attempts import MergeSpec

ALL = ["bfloat16", "float16", "float32"]


class Files:
    """The control plane's side of an attempt."""

    def __init__(self, adapter):
        self.adapter = adapter

    def download(self, name, path):
        path.parent.mkdir(exist_ok=True)
        return shutil.copyfile(self.adapter / path.name, path)

    def upload(self, name, path):
        assert path.is_file()

    def progress(self):
        pass


@pytest.fixture
def run(tiny_entry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(factor, precisions, base="bfloat16"):
        adapter = tiny.scale_adapter(tiny.save_adapter(tiny_entry, tmp_path / "in"), factor)
        entry = tiny_entry.model_copy(update={"precision": base})
        return merge(Files(adapter), MergeSpec(base_model=entry, precisions=precisions, thinking=False, prompts=None))

    return run


@pytest.mark.parametrize(("factor", "precision"), [(1, "bfloat16"), (0.01, "float16"), (0.0003, "float32")])
def test_the_first_precision_that_keeps_the_update_is_chosen(run, factor, precision):
    merged = run(factor, ALL).merge
    assert merged.precision == precision
    assert merged.check.error < 0.1 * merged.check.update
    assert {t.dtype for t in load_file("outputs/model.safetensors").values()} == {getattr(torch, precision)}


def test_a_precision_that_was_insisted_on_fails_saying_what_it_loses(run):
    error = run(0.001, ["bfloat16"]).error
    assert error.code == "update_lost"
    assert "rounding the merged weights to bfloat16 moves them" in error.message
    assert not Path("outputs").exists()


def test_the_weights_are_pefts_own_merge(run, tiny_entry, tmp_path):
    run(1, ["float32"], base="float32")
    base = AutoModelForCausalLM.from_pretrained(tiny_entry.source)
    expected = PeftModel.from_pretrained(base, str(tmp_path / "in")).merge_and_unload().state_dict()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("outputs").state_dict(), expected)


def test_weights_past_float16s_range_are_not_served_in_it(run):
    assert "overflows float16" in run(1e6, ["float16"]).error.message


def test_the_check_is_made_on_the_adapters_own_answers(run, tiny_entry, tmp_path, monkeypatch):
    references = []
    monkeypatch.setattr(
        "tunery.runner.merge.workload.ReferenceLogprobs",
        lambda *arguments: references.append(ReferenceLogprobs(*arguments)) or references[-1],
    )
    probes = run(1, ["float32"], base="float32").merge.probes
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_entry.source), str(tmp_path / "in"))
    for probe, answer in zip(probes, references[0].answers, strict=True):
        logits = tuned(torch.tensor([probe.token_ids + answer[:-1]])).logits[0, -len(answer) :]
        assert logits.argmax(1).tolist() == answer
        assert logits[0].log_softmax(0).max().item() == pytest.approx(probe.logprob, abs=1e-4)


def test_a_large_model_is_written_in_shards_that_load_as_the_whole_does(run, monkeypatch):
    run(1, ["bfloat16"])
    whole = load_file(Path("outputs").rename("whole") / "model.safetensors")
    monkeypatch.setattr("tunery.runner.merge.weights.SHARD_BYTES", 20_000)
    assert sum(name.endswith(".safetensors") for name in run(1, ["bfloat16"]).merge.files) > 3
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("outputs").state_dict(), whole, rtol=0, atol=0)
