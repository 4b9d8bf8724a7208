import pytest
from safetensors.numpy import load_file, save_file

from tests.support import tasks, tiny
from tests.support.tasks import MODEL
from tunery import APIError

WEIGHTS = "adapter_model.safetensors"


def stored_files(server, tenant):
    return list((server.folder / "blobs/tenants" / tenant.id).rglob("adapter_*"))


def with_prefix(path):
    """Rename the adapter's tensors so that they match no layer of the base model."""
    save_file(
        {key.replace("model.layers", "model.language_model.layers"): v for key, v in load_file(path).items()}, path
    )


@pytest.mark.parametrize(
    ("options", "damage", "message"),
    [
        ({}, with_prefix, r"language_model.* matches no layer .* like 'base_model.model.model.layers.0"),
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
