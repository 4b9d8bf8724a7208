import json

import numpy
import pytest
from safetensors.numpy import load_file, save, save_file

from tests.support import tasks, tiny
from tests.support.reference import assert_served_like_peft
from tests.support.staged import CONFIG
from tests.support.tasks import MODEL
from tunery import APIError
from tunery.schemas.models import tensor_names
from tunery.serving.adapters import imports

WEIGHTS = "adapter_model.safetensors"


def stored_files(server, tenant):
    return list((server.folder / "blobs/tenants" / tenant.id).rglob("adapter_*"))


def with_prefix(path):
    """Rename the adapter's tensors so that they match no layer of the base model."""
    save_file({key.replace("model.layers", "model.decoder.layers"): v for key, v in load_file(path).items()}, path)


@pytest.mark.parametrize(
    ("options", "damage", "message"),
    [
        ({}, with_prefix, r"decoder.* matches no layer .* like 'base_model.model.model.layers.0"),
        ({}, lambda path: path.write_bytes(path.read_bytes()[:-100]), "cut off"),
        ({}, lambda path: path.write_bytes(path.read_bytes()[:100]), "cut off"),
        ({"use_dora": True}, None, "use_dora is not supported"),
        ({"r": 128}, None, "the rank is 128, and the highest that this installation allows is 64"),
        ({"target_modules": ["q_proj", "lm_head"]}, None, "lm_head.* matches no layer"),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_bad_adapter_is_refused_and_other_models_keep_answering(
    server, tenant, tiny_entry, tmp_path, options, damage, message
):
    tiny.save_adapter(tiny_entry, tmp_path, **options)
    if damage:
        damage(tmp_path / WEIGHTS)
    with pytest.raises(APIError, match=message) as refusal:
        tenant.sdk.adapters.upload(MODEL, tmp_path)
    assert (refusal.value.status, stored_files(server, tenant)) == (400, [])
    assert tenant.sdk.chat(MODEL, "hi", max_tokens=1).choices


def test_an_adapter_comes_back_unchanged_and_deleting_it_removes_its_files(server, tenant, tiny_entry, tmp_path):
    folder = tiny.save_adapter(tiny_entry, tmp_path / "in")
    files = {
        "adapter_config": (folder / "adapter_config.json").read_bytes(),
        "adapter_model": (folder / WEIGHTS).read_bytes(),
    }
    first, again = (
        tenant.http.post(
            "/v1/adapters", data={"base_model": MODEL}, files=files, headers={"Idempotency-Key": "k"}
        ).json()
        for _ in range(2)
    )
    assert (first, len(stored_files(server, tenant))) == (again, 2)
    downloaded = tenant.sdk.adapters.download(first["id"], tmp_path / "out")
    assert (downloaded / WEIGHTS).read_bytes() == files["adapter_model"]
    assert tenant.sdk.chat(first["model"], "hi", max_tokens=1).choices
    tenant.sdk.adapters.delete(first["id"])
    with pytest.raises(APIError, match="does not exist"):
        tenant.sdk.chat(first["model"], "hi", max_tokens=1)
    assert stored_files(server, tenant) == []


def test_a_job_starts_from_an_import_that_covers_only_some_layers(tenant, tiny_entry, tmp_path):
    imported = tenant.sdk.adapters.upload(MODEL, tiny.save_adapter(tiny_entry, tmp_path, target_modules=["v_proj"]))
    job = tenant.sdk.jobs.wait(tasks.start(tenant, "def grade(s, i): return 0", model=imported.model, max_steps=1))
    before, after = (
        tenant.sdk.chat(m, "hi", max_tokens=20, temperature=0).text for m in (imported.model, job.fine_tuned_model)
    )
    assert after == before != tenant.sdk.chat(MODEL, "hi", max_tokens=20, temperature=0).text


def test_a_converted_import_is_served_like_the_original_and_starts_a_job(tenant, tiny_entry, tmp_path):
    options = {"use_rslora": True, "rank_pattern": {"v_proj": 6}, "alpha_pattern": {"up_proj": 3}}
    saved = tiny.save_adapter(tiny_entry, tmp_path / "saved", **options)
    imported = tenant.sdk.adapters.upload(MODEL, saved)
    assert (imported.rank, len(imported.notes)) == (6, 1)
    stored = tenant.sdk.adapters.download(imported.id, tmp_path / "stored")
    assert imported.bytes == sum(path.stat().st_size for path in stored.iterdir())
    job = tasks.start(tenant, "def grade(s, i): return 0", model=imported.model, max_steps=1, lora_rank=6)
    for model in (imported.model, tenant.sdk.jobs.wait(job).fine_tuned_model):
        assert_served_like_peft(
            tenant, model, tiny_entry.source, [{"role": "user", "content": "hi"}], saved, download=False
        )


def test_the_size_after_conversion_counts_against_the_quota(server, tenant, tiny_entry, tmp_path):
    saved = tiny.save_adapter(tiny_entry, tmp_path, r=1, rank_pattern={r"0\.self_attn\.q_proj": 64})
    uploaded = (saved / WEIGHTS).stat().st_size
    server.operator.tenants.update(tenant.id, storage_quota_bytes=2 * uploaded)
    with pytest.raises(APIError, match="no room for"):
        tenant.sdk.adapters.upload(MODEL, saved)
    assert stored_files(server, tenant) == []
    server.operator.tenants.update(tenant.id, storage_quota_bytes=10**8)
    size = tenant.sdk.adapters.upload(MODEL, saved).bytes
    assert (tenant.sdk.storage.get().used_bytes, tenant.sdk.storage.get().uploading_bytes) == (size, 0)
    assert size > 2 * uploaded


@pytest.mark.parametrize(
    ("layer", "limit", "status", "message"),
    [
        ("self_attn.q_proj", 1000, 413, "As a plain LoRA, with every layer at rank 2"),
        ("mlp.experts.0.up_proj", 10**6, 400, "mixture of experts are not served"),
    ],
)
def test_an_import_is_refused_if_it_grows_too_large_or_changes_an_expert(
    stage, monkeypatch, layer, limit, status, message
):
    layer = f"model.layers.0.{layer}"
    monkeypatch.setattr(imports, "_linear_layers", lambda _: {layer: (600, 4)})
    monkeypatch.setattr(imports, "max_adapter_bytes", lambda _: limit)
    tensors = dict(zip(tensor_names(layer), [numpy.ones((2, 4), "f"), numpy.ones((600, 2), "f")], strict=True))
    config = CONFIG | {"use_rslora": True, "target_modules": [layer]}
    files = {"adapter_config": json.dumps(config).encode(), "adapter_model": save(tensors)}
    reply = stage.tenant().post("/v1/adapters", data={"base_model": MODEL}, files=files)
    assert (reply.status_code, message in reply.json()["error"]["message"]) == (status, True)
