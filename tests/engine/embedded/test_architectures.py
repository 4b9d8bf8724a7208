"""The embedded engine gives each architecture's own log-probabilities, or refuses the model as it loads."""

import pytest
from peft import PeftModel

from tests.engine.embedded.test_scheduler import Harness, assert_like
from tests.support import families, tiny
from tunery.engine.embedded import scheduler
from tunery.engine.linear import NO_ADAPTER

TEXT = [(7 * at) % 250 for at in range(200)]
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}


def assert_serves_like_peft(entry, folder, monkeypatch):
    """Mix two adapters and the base model in a cache so small that answers pause, with prompts that share a start."""
    monkeypatch.setitem(scheduler.ENGINE_PROMPT_TOKENS_A_STEP, "cpu", 27)
    harness = Harness(entry)
    object.__setattr__(harness.model, "end_ids", frozenset())
    base = families.stock_network(entry.source)
    variants = [(base, NO_ADAPTER)]
    for seed in (1, 2):
        adapter = families.save_adapter(entry, folder / f"adapter{seed}", seed)
        tuned = PeftModel.from_pretrained(families.stock_network(entry.source), str(adapter))
        variants.append((tuned, harness.batcher.layers.read(adapter)))
    runs = []
    for number, (network, lora) in enumerate(variants * 2):
        prompt = [*TEXT[: 30 + 3 * number], number]
        max_tokens = families.WINDOW + 4 if number == 1 else 6
        runs.append((network, *harness.submit(prompt, lora, max_tokens, n=1 + number % 2, temperature=1)))
        harness.scheduler.step()
    harness.drain()
    for run in runs:
        assert_like(*run)
    assert [generation.cached_tokens > 20 for _, generation, _ in runs] == [False] * 3 + [True] * 3
    with pytest.raises(AssertionError):
        assert_like(base, *runs[1][1:])


@pytest.mark.parametrize("name", families.ROWS)
def test_every_family_is_served_like_peft(family_entry, name, tmp_path, monkeypatch):
    assert_serves_like_peft(family_entry(name), tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("olmo2", {}),
        ("granite", {"attention_multiplier": 0.2, "logits_scaling": 2.0}),
        ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
        ("cohere", {"logit_scale": 1.0}),
        ("gpt_neox", {}),
        ("phimoe", {"sliding_window": 8, "num_local_experts": 4}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("bamba", MAMBA | {"attn_layer_indices": [1]}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
)
def test_unlisted_architectures_are_served_like_peft(architecture, config, tmp_path, monkeypatch):
    assert_serves_like_peft(tiny.build(tmp_path / "model", architecture, **config), tmp_path, monkeypatch)
