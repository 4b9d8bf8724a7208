"""An update on several real ranks equals one rank's, whether each holds the whole base or a shard of it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

import pytest
import torch

from tests.learner.distributed.comparing import (
    UNEVEN,
    adapter,
    assert_close,
    assert_same_result,
    datum,
    gradient,
    grpo,
    on_one_rank,
    rollouts,
    short_passes,
    supervised,
)
from tests.support import families, quantised, tiny
from tests.support.learning import flat
from tests.support.ranks import REPLICATED, SHARDED, TWO_BY_TWO, on_ranks, processes
from tunery.engine.tokens import SamplingParams
from tunery.learner import scoring
from tunery.learner.decoding.batches import sample
from tunery.learner.paths import network_for
from tunery.schemas import pool_operations as wire
from tunery.schemas.pool_layouts import PoolLayout

pytestmark = pytest.mark.services

LAYOUTS = [
    pytest.param(REPLICATED, id="replicated"),
    pytest.param(SHARDED, id="sharded"),
    pytest.param(TWO_BY_TWO, id="2x2", marks=pytest.mark.long),
    pytest.param(PoolLayout(per_node=3, learner_ranks=3, ranks_per_copy=3), id="3 shards", marks=pytest.mark.long),
]


def count_passes(counts, _, rank):
    likelihood = scoring.likelihood

    def counted(*arguments):
        counts[rank] += 1
        return likelihood(*arguments)

    scoring.likelihood = counted


def check_steps(counts, model):
    ours, theirs = adapter(model), adapter(on_one_rank(model))
    start = flat(ours.weights.tensors)
    for step, recipe in enumerate(["grpo", "dapo", "cispo"]):
        scored = assert_same_result(ours, theirs, grpo(rollouts(UNEVEN, step), recipe))
        assert {"kl", "clipped_share", "sampler_mismatch"} == scored.metrics.keys()
        assert all(counts)
        # One sequence leaves the other ranks with nothing to learn from. Its gradient is added to the first.
        before = counts[1:]
        assert_same_result(ours, theirs, grpo(rollouts([1], step)))
        assert counts[1:] == before
        update = wire.OptimStep(learning_rate=1e-2, eps=1e-4)  # or Adam would magnify the rounding of tiny gradients
        assert ours.optim_step(update).gradient_norm == pytest.approx(theirs.optim_step(update).gradient_norm, rel=1e-4)
    assert_close(flat(ours.weights.tensors) - start, flat(theirs.weights.tensors) - start, 1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_several_steps_with_uneven_groups_and_idle_ranks_equal_one_ranks(tiny_entry, layout):
    counts = processes.RawArray("i", layout.learner_ranks)
    on_ranks(partial(check_steps, counts), tiny_entry, layout, short_passes(tiny_entry), partial(count_passes, counts))


def check_operations(start, model):
    alone = on_one_rank(model)
    data = rollouts(UNEVEN)
    ours, theirs = adapter(model), adapter(alone)
    assert_same_result(ours, theirs, wire.Forward(data=data))
    assert_same_result(ours, theirs, wire.Forward(data=data, reference=True))  # which is the base, with no LoRA
    assert_same_result(ours, theirs, wire.Forward(data=data, loss=grpo(data).loss))
    assert_same_result(ours, theirs, supervised(data))
    # This datum has so many targets that it is cut into pieces, which go to different ranks.
    many = wire.Datum(token_ids=list(range(20)), positions=[at % 20 for at in range(900)], targets=[1, 2, 3] * 300)
    assert_same_result(ours, theirs, supervised([many]))
    schemas = [{"enum": ["never used"]}, {"type": "integer"}, {"type": "string"}]
    encode = model.tokenizer.hf_tokenizer.encode
    held = [datum([at] * 50, encode(f'"a{at}"' if at % 2 else f"1{at}"), schema_index=1 + at % 2) for at in range(5)]
    assert_same_result(ours, theirs, supervised(held, schemas=schemas))

    ours, theirs = (adapter(each, start, keeps_reference=True) for each in (model, alone))
    assert_same_result(ours, theirs, grpo(data))
    for state in (ours, theirs):
        state.optim_step(wire.OptimStep(learning_rate=1e-2, eps=1e-4))
    assert_same_result(ours, theirs, wire.Forward(data=data, reference=True))

    # Another adapter, of another shape, has an operation on its own thread after each of the first's rounds.
    other, other_alone = (adapter(each, rank=2, layers="mlp") for each in (model, alone))
    between = []
    with ThreadPoolExecutor(1) as thread:
        other_operation = partial(thread.submit, assert_same_result, other, other_alone, supervised(rollouts([2, 2])))
        ours.on_progress = lambda: between.append(other_operation().result())
        assert_same_result(ours, theirs, grpo(rollouts(UNEVEN * 2)))
    assert len(between) > 1
    check_sampling(ours, model, theirs, alone)


def check_sampling(ours, model, theirs, alone):
    prompts = [list(range(20))] * 2 + [[5, 6]]
    sampling = SamplingParams(4, 0.8, seed=1)
    found = list(chain(*sample(model, ours.weights, prompts, sampling)))
    expected = list(chain(*sample(alone, theirs.weights, prompts, sampling)))
    assert [token.id for token in found] == [token.id for token in expected]
    assert_close(*(torch.tensor([token.sampled_logprob for token in tokens]) for tokens in (found, expected)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_kind_of_operation_gives_what_one_rank_does(tiny_entry, tmp_path, layout):
    start = tiny.save_adapter(tiny_entry, tmp_path)
    on_ranks(partial(check_operations, start), tiny_entry, layout, short_passes(tiny_entry))


def check_model(model):
    alone = on_one_rank(model)
    ours, theirs = adapter(model), adapter(alone)
    check_sampling(ours, model, theirs, alone)
    assert_same_result(ours, theirs, grpo(rollouts([1])))  # before the followers have been sent any weights
    assert_same_result(ours, theirs, grpo(rollouts(UNEVEN)))
    assert_same_result(ours, theirs, wire.Forward(data=rollouts(UNEVEN)))
    return network_for(model).shares_prefixes


@pytest.mark.parametrize(
    ("name", "recomputes"),
    [
        pytest.param(name, recomputes, marks=[] if recomputes and name == "qwen3-moe" else pytest.mark.long)
        for name in families.ROWS
        for recomputes in (True, False)
    ],
)
def test_a_sharded_family_learns_and_samples_as_on_one_rank(family_entry, name, recomputes):
    entry = family_entry(name)
    assert on_ranks(check_model, entry, SHARDED, short_passes(entry, activation_checkpointing=recomputes))


@pytest.mark.parametrize(
    ("architecture", "options", "shares_prefixes"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
        pytest.param("phi", {}, True, marks=pytest.mark.long),  # its output head has a bias
        pytest.param("gemma2", {}, False, marks=pytest.mark.long),  # its probe fails in the middle of a pass
    ],
)
def test_an_unlisted_architecture_is_probed_and_trained_while_sharded(tmp_path, architecture, options, shares_prefixes):
    entry = tiny.build(tmp_path, architecture, **options)
    assert on_ranks(check_model, entry, SHARDED, short_passes(entry)) == shares_prefixes


@pytest.mark.long
def test_a_base_in_4_bits_is_replicated(family_entry):
    entry = family_entry("qwen3-moe")
    on_ranks(check_model, entry, REPLICATED, short_passes(entry, base_bits=4))


@pytest.mark.long
@pytest.mark.parametrize(("form", "row"), [("fp8 in blocks", "qwen3-moe"), ("mxfp4", None)])
def test_a_quantised_checkpoint_is_dequantised_and_sharded(tmp_path, form, row):
    copies = quantised.build(tmp_path, form, row)
    entry = copies.original.model_copy(update={"source": str(copies.quantised)})
    on_ranks(check_model, entry, SHARDED, short_passes(entry))


def check_in_16_bits(model):
    ours, theirs = adapter(model), adapter(on_one_rank(model))
    request = supervised(rollouts(UNEVEN))
    assert ours.forward_backward(request).loss == pytest.approx(theirs.forward_backward(request).loss, rel=0.01)
    assert_close(gradient(ours), gradient(theirs), 0.2)


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gpt-oss"])
def test_a_sharded_base_learns_in_bfloat16_as_it_would_on_a_gpu(family_entry, name):
    entry = family_entry(name)
    on_ranks(check_in_16_bits, entry, SHARDED, short_passes(entry, dtype="bfloat16", activation_checkpointing=True))
