"""A pool's operations, through its server and a runner's client."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.server import eventually
from tunery.engine.faults import CannotLoadError
from tunery.engine.model import load_model
from tunery.engine.tokens import SamplingParams
from tunery.learner import scoring
from tunery.learner.steps.grpo import Learner
from tunery.memory.budget import DoesNotFitError
from tunery.runner.local_training import LocalLearner
from tunery.runner.pool_client import PoolFailedError, PoolOutOfMemoryError
from tunery.runner.rollouts.sampler import PoolSampler
from tunery.schemas import pool_operations as wire
from tunery.schemas.attempts import CHECKPOINT_FILES, OPTIMIZER_STATE
from tunery.schemas.base import InvalidInputError
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool import turns

STEP = wire.OptimStep(learning_rate=0.01)


def cross_entropy(*sequences, weight=1.0):
    data = [
        wire.Datum(token_ids=ids, positions=[len(ids) - 1], targets=[7], values={"weights": [weight]})
        for ids in sequences
    ]
    return wire.ForwardBackward(data=data, loss=wire.TokenLoss(name="cross_entropy"))


def saved_bytes(adapter, folder):
    adapter.save(folder)
    return [(folder / name).read_bytes() for name in CHECKPOINT_FILES]


def settings_of(seed):
    return Hyperparameters(
        recipe=["grpo", "gspo", "dapo"][seed], lora_rank=2 + seed, kl_coef=seed / 10, updates_per_step=1 + seed % 2
    )


def fixed_steps(model, seed):
    """Take two steps on answers that do not depend on the learner."""
    source = LocalLearner(model, Hyperparameters(), 0)
    for step in range(2):
        answers = source.sample([[1, 2, seed]] * 4, SamplingParams(6, seed=step))
        yield [[answer.rollout(step, score) for score, answer in enumerate(answers)]]


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("llama", {}), ("gemma3_text", {}), ("lfm2", {"layer_types": ["conv", "full_attention"]})],
    ids=["fast path", "general path", "padded"],
)
def test_adapters_that_train_at_once_end_with_the_bytes_that_each_gets_alone(
    start_replica, tmp_path, monkeypatch, architecture, options
):
    monkeypatch.setattr(turns, "LEAD_SECONDS", 0)  # so that the turn changes hands after every pass
    entry = tiny.build(tmp_path / "model", architecture, **options)
    sizes = entry.hardware.model_copy(update={"training_tokens": 8})
    replica = start_replica(load_model(entry, sizes))
    model = load_model(entry, sizes)
    alone = [LocalLearner(model, settings_of(seed), seed) for seed in range(3)]
    steps = [list(fixed_steps(model, seed)) for seed in range(3)]

    def train(seed):
        client = replica.connect(f"job-{seed}")
        client.create(wire.Create.for_job(settings_of(seed), seed))
        learner = Learner(client, settings_of(seed))
        for groups in steps[seed]:
            assert len(list(PoolSampler(client, model, 40)([[3, seed]] * 9, SamplingParams(8)))) == 9
            assert learner.step(groups).gradient_norm > 0
        return saved_bytes(client, tmp_path / f"shared-{seed}")

    with ThreadPoolExecutor(3) as threads:
        shared = list(threads.map(train, range(3)))
    for seed, learner in enumerate(alone):
        for groups in steps[seed]:
            learner.step(groups)
        assert saved_bytes(learner.state, tmp_path / f"alone-{seed}") == shared[seed]
    report = replica.adapters.report()
    assert sum(share.seconds for share in report.shares.values()) == pytest.approx(report.busy_seconds)


def test_a_seed_samples_the_same_answers_as_with_no_pool(replica):
    prompts = [[1, 2]] * 5 + [[3]] * 4
    sampling = SamplingParams(8, 0.7, seed=5)
    client = replica.adapter("a")
    found = PoolSampler(client, replica.model, replica.model.hardware.sampling_tokens)(prompts, sampling)
    expected = LocalLearner(replica.model, Hyperparameters(lora_rank=4, lora_alpha=8), 0).sample(prompts, sampling)
    assert [answer.rollout(0, 0) for answer in found] == [answer.rollout(0, 0) for answer in expected]
    assert client.pop_sampling_seconds(0) > 0


def test_many_targets_for_few_tokens_take_several_passes_and_give_the_same_gradient(replica, monkeypatch):
    def datum(width, first):
        positions = [position for position in range(10) for _ in range(width)]
        targets = [(first + at) % 250 for at in range(len(positions))]
        weights = [target / 250 for target in targets]
        return wire.Datum(token_ids=list(range(10)), positions=positions, targets=targets, values={"weights": weights})

    def run(name):
        client = replica.adapter(name)
        request = wire.ForwardBackward(data=data, loss=wire.TokenLoss(name="cross_entropy"))
        scored = client.forward_backward(request)
        logprobs = [logprob for each in scored.logprobs for logprob in each]
        return [*logprobs, scored.loss, client.optim_step(STEP).gradient_norm]

    def counting(model, weights, data, *rest):
        sizes.append(sum(len(each.targets) for each in data))
        return likelihood(model, weights, data, *rest)

    limit = scoring.TARGETS_PER_TOKEN * replica.model.hardware.training_tokens
    data = [datum(limit // 4, 0), *(datum(limit // 25, first) for first in range(3))]
    sizes = []
    likelihood = scoring.likelihood
    monkeypatch.setattr(scoring, "likelihood", counting)
    in_pieces = run("a")
    assert max(sizes) <= limit < sum(sizes)
    monkeypatch.setattr(scoring, "TARGETS_PER_TOKEN", 1000)
    assert in_pieces == pytest.approx(run("b"), rel=1e-4)


def test_a_repeated_operation_runs_once_and_one_out_of_order_is_refused(replica):
    client = replica.adapter("a")
    client.forward_backward(cross_entropy([1, 2]))
    http = httpx.Client(base_url=replica.url, headers={"Authorization": f"Bearer {replica.token('a')}"})

    def version(number):
        return eventually(lambda: http.put(f"/operations/{number}", content=STEP.model_dump_json()).json()["result"])

    assert [version(3)["version"], version(3)["version"]] == [1, 1]
    assert [http.put(f"/operations/{n}", content=STEP.model_dump_json()).status_code for n in (2, 5)] == [409, 409]
    failure = eventually(lambda: http.put("/operations/4", content='{"operation": "fly"}').json()["failure"])
    assert failure["code"] == "invalid_input"


def test_a_token_opens_only_its_own_adapter_and_none_once_its_runner_has_ended(replica, tmp_path):
    replica.adapter("a").save(tmp_path / "saved")

    def status(token):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.get(f"{replica.url}/files/{OPTIMIZER_STATE}", headers=headers).status_code

    assert (status(replica.token("a")), status(replica.token("b"))) == (200, 404)
    renamed = "a" + replica.token("b")[1:]
    assert {status(token) for token in (renamed, Ticket("a", "a").signed("another key"), "a")} == {401}
    replica.adapters.drop(["a"])
    assert status(replica.token("a")) == 401
    assert list(replica.adapters.report().shares) == ["b"]
    eventually(lambda: not (tmp_path / "replica-0" / "a").exists())


def test_a_save_is_reported_with_its_seconds_before_it_is_answered(replica, tmp_path):
    client = replica.adapter("a")
    client.forward_backward(cross_entropy([1, 2]))
    client.save(tmp_path / "saved")
    at_save = client.seconds
    client.optim_step(STEP)
    assert [report.shares["a"].saved_seconds for report in replica.reports] == [at_save]
    assert 0 < replica.adapters.report().shares["a"].saved_seconds < client.seconds


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), PoolOutOfMemoryError),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), PoolOutOfMemoryError),
        (FloatingPointError("not a number"), FloatingPointError),
        (KeyError("a bug"), PoolFailedError),
    ],
)
def test_an_operation_that_fails_halfway_leaves_no_trace(
    start_replica, tiny_entry, tmp_path, monkeypatch, fault, error
):
    replica = start_replica(load_model(tiny_entry, tiny_entry.hardware.model_copy(update={"training_tokens": 2})))
    likelihood = scoring.likelihood

    def failing(model, weights, data, *rest):
        if data[0].token_ids == [9, 9]:
            raise fault
        return likelihood(model, weights, data, *rest)

    monkeypatch.setattr(scoring, "likelihood", failing)
    troubled, calm = replica.adapter("a"), replica.adapter("b")
    for client in (troubled, calm):
        client.forward_backward(cross_entropy([1, 2]))
    with pytest.raises(error):
        troubled.forward_backward(cross_entropy([3, 4], [9, 9]))
    for client in (troubled, calm):
        client.optim_step(STEP)
    assert saved_bytes(troubled, tmp_path / "a") == saved_bytes(calm, tmp_path / "b")


def test_an_adapter_of_nan_fails_alone(replica, tiny_entry, tmp_path):
    folder = tiny.save_adapter(tiny_entry, tmp_path / "nan")
    tensors = load_file(folder / "adapter_model.safetensors")
    save_file({name: tensor * torch.nan for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    broken, sound = replica.adapter("a", folder), replica.adapter("b")
    request = wire.Sample(prompts=[wire.Prompt(token_ids=[1], count=3)], max_tokens=20, seed=0)
    alone = [sound.result(row).token_ids for row in sound.sample(request)]
    failing, beside = broken.sample(request)[0], sound.sample(request)
    with pytest.raises(FloatingPointError):
        broken.result(failing)
    with pytest.raises(FloatingPointError):
        broken.forward_backward(cross_entropy([1, 2]))
    assert [sound.result(row).token_ids for row in beside] == alone


def test_a_huge_batch_holds_no_neighbour_up_and_can_be_abandoned(start_replica, tiny_entry, monkeypatch):
    monkeypatch.setattr(turns, "LEAD_SECONDS", 0.01)
    entry = tiny_entry.model_copy(update={"context_length": 10**6})
    replica = start_replica(replace(load_model(entry), end_ids=frozenset()))
    paused = threading.Event()

    def give_up():
        if paused.is_set():
            raise InterruptedError

    huge = replica.connect("a", on_progress=give_up)
    huge.create(wire.Create(rank=4, alpha=8, seed=0))
    (endless,) = huge.sample(wire.Sample(prompts=[wire.Prompt(token_ids=[1])], max_tokens=10**6 - 1))
    eventually(lambda: not replica.pool.turns.is_idle)
    assert replica.adapter("b").forward_backward(cross_entropy([1, 2])).loss > 0
    assert not endless.done()
    paused.set()
    with pytest.raises(InterruptedError):
        huge.result(endless)
    paused.clear()
    assert huge.forward_backward(cross_entropy([1, 2])).loss > 0


def test_input_that_the_model_cannot_take_is_refused(replica, tmp_path):
    with pytest.raises(InvalidInputError, match="has not been created"):
        replica.connect("new").optim_step(STEP)
    client = replica.adapter("a")
    with pytest.raises(InvalidInputError, match="no token 100000"):
        client.forward_backward(cross_entropy([100_000]))
    with pytest.raises(DoesNotFitError, match="Shorten it"):
        client.forward_backward(cross_entropy([1] * (replica.model.entry.context_length + 1)))
    with pytest.raises(InvalidInputError, match="weights"):
        datum = wire.Datum(token_ids=[1], positions=[0], targets=[2])
        client.forward_backward(wire.ForwardBackward(data=[datum], loss=wire.TokenLoss(name="cross_entropy")))
    replica.adapter("wider", rank=8).save(tmp_path / "saved")
    with pytest.raises(CannotLoadError, match="does not fit"):
        client.load(tmp_path / "saved")
    client.save(tmp_path / "saved")
    save_file({"0.step": torch.ones(()), "0.exp_avg": torch.ones(1)}, tmp_path / "saved" / OPTIMIZER_STATE)
    with pytest.raises(CannotLoadError, match="optimiser"):
        client.load(tmp_path / "saved")
    (tmp_path / "saved" / OPTIMIZER_STATE).write_bytes(b"x" * 100)
    with pytest.raises(CannotLoadError):
        client.load(tmp_path / "saved")
    (tmp_path / "saved" / OPTIMIZER_STATE).write_bytes(b"x" * (2**20 + 1))
    with pytest.raises(httpx.HTTPStatusError, match="413"):
        client.load(tmp_path / "saved")


def test_an_idle_adapter_is_moved_out_and_comes_back_with_its_gradient(replica, tmp_path):
    idle, busy = replica.adapter("a"), replica.adapter("b")

    def update(client):
        client.optim_step(STEP)
        client.forward_backward(cross_entropy([1, 2]))

    for client in (idle, idle, busy):
        update(client)
    state = replica.adapters.caller(Ticket("a", "a")).adapter.state
    replica.adapters.move_out_idle(0)
    eventually(lambda: not any(tensor.numel() for tensor in state.tensors()))
    fresh = replica.adapter("c")
    for client in (idle, fresh, fresh, fresh):
        update(client)
    assert saved_bytes(idle, tmp_path / "a") == saved_bytes(fresh, tmp_path / "c")


@pytest.mark.parametrize(("layers", "part"), [("attention", "self_attn"), ("mlp", "mlp")])
def test_an_adapter_may_train_only_one_kind_of_layer(replica, tmp_path, layers, part):
    client = replica.adapter("a", layers=layers)
    client.forward_backward(cross_entropy([1, 2]))
    assert client.optim_step(STEP).gradient_norm > 0
    client.save(tmp_path / "saved", with_optimizer=False)
    assert {name.split(".")[5] for name in load_file(tmp_path / "saved" / "adapter_model.safetensors")} == {part}


def test_the_optimisers_state_is_numbered_as_in_a_checkpoint_from_before_training_pools(replica, tiny_entry, tmp_path):
    """Those numbered it by the order of PEFT's parameters, and a job that was paused then resumes from one."""
    adapter = replica.adapter("a")
    for _ in range(2):
        adapter.forward_backward(cross_entropy([1, 2, 3]))
        adapter.optim_step(wire.OptimStep(learning_rate=0.01))
    adapter.save(tmp_path / "saved")
    policy = PeftModel.from_pretrained(load_model(tiny_entry).network, tmp_path / "saved", is_trainable=True)
    theirs = [weight for weight in policy.parameters() if weight.requires_grad]
    ours = replica.adapters.caller(Ticket("a", "a")).adapter.state.weights.tensors
    state = load_file(tmp_path / "saved" / OPTIMIZER_STATE)
    for index, (weight, our_weight) in enumerate(zip(theirs, ours, strict=True)):
        assert weight.equal(our_weight) and state[f"{index}.exp_avg"].shape == weight.shape
