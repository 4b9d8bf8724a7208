"""The embedded engine gives each architecture's own log-probabilities, or refuses the model as it loads."""

import pytest
from peft import PeftModel

from tests.engine.embedded.test_scheduler import Harness, assert_like
from tests.support import families, tiny
from tunery.engine.embedded import scheduler
from tunery.engine.embedded.exactness import UnsupportedModelError
from tunery.engine.linear import NO_ADAPTER

TEXT = [(7 * at) % 250 for at in range(600)]
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
LATENT = {"num_key_value_heads": 4, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "q_lora_rank": 16}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
# These rows have between them each kind of layer. The others are left to `make test-long`.
QUICK_ROWS = {"qwen3.5-moe", "gemma4", "mistral3", "gpt-oss"}
EVERY_ROW = [pytest.param(name, marks=[] if name in QUICK_ROWS else pytest.mark.long) for name in families.ROWS]


def endless_harness(entry, cache_tokens=10_000):
    harness = Harness(entry, cache_tokens)
    object.__setattr__(harness.model, "end_ids", frozenset())
    return harness


def assert_serves_like_peft(entry, folder, monkeypatch):
    """Mix two adapters and the base model, with chunked prompts that share a start, and one or two choices."""
    monkeypatch.setitem(scheduler.ENGINE_PROMPT_TOKENS_A_STEP, "cpu", 27)
    harness = endless_harness(entry)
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


@pytest.mark.parametrize("name", EVERY_ROW)
def test_every_family_is_served_like_peft(family_entry, name, tmp_path, monkeypatch):
    assert_serves_like_peft(family_entry(name), tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 0.5}),
        ("bamba", MAMBA | {"attn_layer_indices": [1]}),
        pytest.param("olmo2", {}, marks=pytest.mark.long),
        pytest.param("granite", {"attention_multiplier": 0.2, "logits_scaling": 2.0}, marks=pytest.mark.long),
        pytest.param("cohere", {"logit_scale": 1.0}, marks=pytest.mark.long),
        pytest.param("gpt_neox", {}, marks=pytest.mark.long),
        pytest.param("stablelm", {}, marks=pytest.mark.long),
        pytest.param("deepseek_v3", LATENT | {"first_k_dense_replace": 2}, marks=pytest.mark.long),
        pytest.param("phimoe", {"sliding_window": 8, "num_local_experts": 4}, marks=pytest.mark.long),
        pytest.param("lfm2", {"layer_types": ["conv", "full_attention"]}, marks=pytest.mark.long),
        pytest.param("llama", DYNAMIC_ROPE, marks=pytest.mark.long),
    ],
)
def test_unlisted_architectures_are_served_like_peft(architecture, config, tmp_path, monkeypatch):
    assert_serves_like_peft(tiny.build(tmp_path / "model", architecture, **config), tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("architecture", "config", "entry_changes", "reason"),
    [
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 32}, {}, "of the type chunked_attention"),
        ("llama", DYNAMIC_ROPE, {"context_length": 9000}, "a context of at most 8,192 tokens"),
        ("bloom", {}, {"precision": "bfloat16"}, "mix tokens in a way that the engine does not know"),
        ("diffllama", {}, {}, "logits differ"),
        ("mamba", {}, {}, "cannot take a batch of sequences"),
    ],
)
def test_a_model_that_cannot_be_served_exactly_is_refused(architecture, config, entry_changes, reason, tmp_path):
    entry = tiny.build(tmp_path, architecture, **config).model_copy(update=entry_changes)
    with pytest.raises(UnsupportedModelError, match=f"cannot run the {architecture} architecture: .*{reason}"):
        Harness(entry)


def test_queries_are_scaled_by_their_own_positions_in_a_long_prompt(family_entry):
    entry = family_entry("mistral3")  # its scale first changes at position 512
    harness = endless_harness(entry)
    runs = [harness.submit(prompt, max_tokens=4, n=2, temperature=1) for prompt in (TEXT[:510], TEXT[5:20])]
    harness.drain()
    for run in runs:
        assert_like(families.stock_network(entry.source), *run)


def test_layers_that_share_keys_and_values_hold_them_once(family_entry):
    harness = endless_harness(family_entry("gemma4"))
    generation, _ = harness.submit(TEXT[:20])
    harness.scheduler.step()
    (segment,) = generation.segments(1)
    assert sorted(tensor.shape[-1] for tensor in segment.cache.layers.values()) == [32, 64]
