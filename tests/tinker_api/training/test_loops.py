"""Training loops of the stock client, on a real server: saving, going on, losing a pool, and paying."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tasks
from tests.support.reference import assert_served_like_peft
from tests.support.server import Server, eventually
from tests.support.tinker import run_client

# `learn` teaches a model to follow each letter by the next, and returns each step's loss.
LOOP = """
import pathlib, time
service = tinker.ServiceClient()
letters = list(b"abcdefghijklmnopqrstuvwxyz")

def datum(tokens, weight=1.0):
    inputs = {"target_tokens": tokens[1:], "weights": [weight] * (len(tokens) - 1)}
    return types.Datum(types.ModelInput.from_ints(tokens[:-1]), inputs)

data = [datum(letters[start:]) for start in range(4)]
adam = types.AdamParams(learning_rate=0.01)

def learn(client, steps):
    futures = [(client.forward_backward(data, "cross_entropy"), client.optim_step(adam)) for _ in range(steps)]
    return [(scored.result().metrics["loss:sum"], stepped.result())[0] for scored, stepped in futures]

def error_of(future):
    try:
        future.result()
    except tinker.TinkerError as error:
        return str(error)

def wait_for_test(name):
    pathlib.Path(name).touch()
    while pathlib.Path(name).exists():
        time.sleep(0.05)
"""


def run_loop(server, tenant, folder, script, **given):
    return run_client(server, tenant.key, folder, LOOP + script, **{"model": tasks.MODEL} | given)


@pytest.mark.services
def test_a_loop_with_the_clients_defaults_teaches_a_model_that_is_then_an_ordinary_adapter(
    server, tenant, tiny_entry, tmp_path
):
    script = """
with service:
    client = service.create_lora_training_client(given["model"]).result()
    report(losses=learn(client, 12), info=client.get_info().model_dump())
    path = client.save_weights_for_sampler("letters").result().path
    prompt, settings = types.ModelInput.from_ints(letters[:3]), types.SamplingParams(max_tokens=5, temperature=0)
    samplers = [client.save_weights_and_get_sampling_client(), service.create_sampling_client(model_path=path)]
    report(said=[bytes(each.sample(prompt, 1, settings).result().sequences[0].tokens).decode() for each in samplers])
    run = tinker.RestClient().get_training_run_by_tinker_path(path).result()
    report(job=run.user_metadata["tunery_job"], name=run.last_sampler_checkpoint.user_metadata["tunery_model"])
"""
    results = run_loop(server, tenant, tmp_path, script)
    assert results["losses"][-1] < results["losses"][0] / 2
    assert (results["said"], results["info"]["lora_rank"]) == (["defgh"] * 2, 32)
    job = tenant.sdk.jobs.wait(results["job"], timeout=60)
    assert (job.status, job.step, job.fine_tuned_model) == ("succeeded", 12, results["name"])
    assert [step["train_loss"] for step in tenant.metrics(job)] == results["losses"]
    used = {line.model: line.quantity for line in tenant.sdk.usage.get(meter="output_tokens").data}
    assert used == {results["name"]: 5, tasks.MODEL: 5}  # unnamed weights are listed under their base model
    assert_served_like_peft(tenant, results["name"], tiny_entry.source, tasks.rows(1)[0]["messages"], tmp_path / "a")
    eventually(lambda: [adapter.model for adapter in tenant.sdk.adapters.list()] == [results["name"]])


@pytest.mark.long
def test_a_saved_state_goes_on_exactly_and_clients_of_one_tenant_take_turns(server, tenant, tmp_path):
    script = """
first = service.create_lora_training_client(given["model"], rank=4, train_mlp=False).result()
learn(first, 2)
path = first.save_state("two").result().path
report(straight=learn(first, 3))
first.forward_backward(data, "cross_entropy").result()  # this gradient must outlast the other clients' turns
report(with_optimizer=learn(service.create_training_client_from_state_with_optimizer(path).result(), 3))
third = service.create_training_client_from_state(path).result()
report(weights_only=learn(third, 3))
third.load_state_with_optimizer(path)
report(reloaded=learn(third, 4))
first.optim_step(adam)
report(after_its_pause=learn(first, 1), fifth=learn(third, 1))
rest = tinker.RestClient()
report(info=rest.get_weights_info_by_tinker_path(path).result().model_dump())
report(runs=rest.list_training_runs().result().cursor.total_count)
rest.set_checkpoint_ttl_from_tinker_path(path, 7200).result()
listed = rest.list_user_checkpoints().result().checkpoints
report(listed=[(each.tinker_path == path, bool(each.expires_at)) for each in listed])
rest.delete_checkpoint_from_tinker_path(path).result()
report(deleted=error_of(service.create_training_client_from_state(path)))
service.close("success").result()
"""
    results = run_loop(server, tenant, tmp_path, script)
    straight = results["straight"]
    assert straight == results["with_optimizer"] == results["reloaded"][:3]
    assert results["weights_only"][0] == straight[0] and results["weights_only"][1] != straight[1]
    assert results["after_its_pause"] == results["fifth"]
    assert (results["info"]["lora_rank"], results["info"]["train_mlp"], results["runs"]) == (4, False, 3)
    assert results["listed"] == [[True, True]]
    assert "There is no checkpoint" in results["deleted"]


@pytest.mark.long
def test_a_request_that_fails_leaves_the_model_as_it_was(server, tenant, tmp_path):
    script = """
client = service.create_lora_training_client(given["model"], rank=4, seed=3).result()
bad = {"unknown": datum([1, 2, 999]), "long": datum([1] * 300), "overflowing": datum(letters, 3e38)}
futures = {name: client.forward_backward([data[0], each], "cross_entropy") for name, each in bad.items()}
futures["muon"] = client.optim_step(types.DimuonParams(learning_rate=0.1))
futures["external"] = client.save_weights_external("outside")
report(after=learn(client, 2), errors={name: error_of(future) for name, future in futures.items()})
report(untroubled=learn(service.create_lora_training_client(given["model"], rank=4, seed=3).result(), 2))
many = client.forward([datum(letters[: 3 + at % 5]) for at in range(1100)], "cross_entropy").result()
report(lengths=[len(output["logprobs"].data) for output in many.loss_fn_outputs])
report(total=many.metrics["loss:sum"], summed=-sum(sum(output["logprobs"].data) for output in many.loss_fn_outputs))
"""
    results = run_loop(server, tenant, tmp_path, script)
    causes = {
        "unknown": "no token 999",
        "long": "the limit is 256",
        "overflowing": "not finite",
        "muon": "'dimuon'",
        "external": "outside store",
    }
    assert all(cause in results["errors"][name] for name, cause in causes.items()), results["errors"]
    assert results["after"] == results["untroubled"]
    assert results["lengths"] == [2 + at % 5 for at in range(1100)]  # the client sent these as two requests
    assert results["total"] == pytest.approx(results["summed"], rel=1e-4)


@pytest.mark.long
def test_a_loop_goes_on_exactly_after_its_pool_its_runner_and_the_server_are_killed(tmp_path, tiny_entry):
    script = """
def run(faults):
    client = service.create_lora_training_client(given["model"], rank=4, seed=3).result()
    losses = learn(client, 2)
    for fault in ("tunery.training_pool", "tunery.runner", "server"):
        if fault == "tunery.runner":
            client.save_state("halfway")
        losses += learn(client, 1)
        client.forward_backward(data[:1], "cross_entropy").result()
        if faults:
            wait_for_test(fault)
    return losses + learn(client, 2)
report(troubled=run(True), untroubled=run(False))
"""
    with Server(tmp_path / "data", tiny_entry) as server, ThreadPoolExecutor() as threads:
        tenant = server.tenant()
        client = threads.submit(run_loop, server, tenant, tmp_path, script)
        for fault, kind in [("tunery.training_pool", "learner-"), ("tunery.runner", "train-"), ("server", "")]:
            eventually(lambda name=fault: (tmp_path / name).exists() or (client.done() and client.result()), 180)
            victims = server.workloads(attempt=f"/{kind}") if kind else []
            assert victims or not kind
            for process in victims:
                process.kill()
            if not kind:
                server.stop(with_signal=9)
                server.start()
            (tmp_path / fault).unlink()
        results = client.result()
        assert results["troubled"] == results["untroubled"]
        troubled = tenant.sdk.jobs.list()[-1]
        retries = [event for event in tenant.sdk.jobs.events(troubled) if "It will resume from step" in event.message]
        assert (len(retries), troubled.step) == (2, 7)


@pytest.mark.long
def test_a_loop_pays_for_its_share_and_stops_at_a_cap_until_that_is_raised(server, tenant, tmp_path):
    script = """
client = service.create_lora_training_client("test/long").result()
data = [datum(letters * 40) for _ in range(4)] + [datum(letters[::-1] * 40)]
started = time.monotonic()
while not (refusal := error_of(client.forward_backward(data, "cross_entropy"))):
    error_of(client.optim_step(adam))
report(refusal=refusal, seconds=time.monotonic() - started)
wait_for_test("capped")
report(losses=learn(client, 1))
"""
    tenant.http.patch("/v1/billing", json={"monthly_cap_micros": 200}).raise_for_status()  # two seconds
    with ThreadPoolExecutor() as threads:
        client = threads.submit(run_loop, server, tenant, tmp_path, script)
        eventually(lambda: (tmp_path / "capped").exists() or (client.done() and client.result()), 180)
        at_the_cap = tenant.used("training_seconds")
        tenant.http.patch("/v1/billing", json={"monthly_cap_micros": None}).raise_for_status()
        (tmp_path / "capped").unlink()
        results = client.result()
    assert "monthly cap" in results["refusal"]
    assert 2 <= at_the_cap < results["seconds"]
    assert len(results["losses"]) == 1


@pytest.mark.long
def test_weights_for_sampling_are_evaluated_promoted_and_merged(server, tenant, tmp_path):
    script = """
client = service.create_lora_training_client(given["model"], rank=4).result()
tokenizer = client.get_tokenizer()
chats = [row["messages"] for row in given["rows"]]
prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
data = [datum(prompt + tokenizer.encode("abcdefghi", add_special_tokens=False)) for prompt in prompts]
learn(client, 40)
client.save_weights_for_sampler("letters").result()
service.close("success").result()
"""
    rows = tasks.rows(20)
    run_loop(server, tenant, tmp_path, script, rows=rows)
    (model,) = [adapter.model for adapter in tenant.sdk.adapters.list()]
    assert ":tinker-letters:" in model
    sdk = tenant.sdk
    sdk.aliases.set("live", tasks.MODEL)
    grader = tasks.python(tasks.LETTERS)
    evaluation = sdk.evaluations.create(models=[tasks.MODEL, model], data=rows, grader=grader, max_completion_tokens=8)
    promotion = sdk.promotions.wait(sdk.promotions.create("live", model, evaluation=evaluation), timeout=200)
    assert promotion.status == "promoted", promotion.reason
    deployment = sdk.deployments.wait(sdk.deployments.create(model), timeout=200)
    for name in ("live", deployment.model):
        reply = tenant.openai.chat.completions.create(
            model=name, messages=rows[0]["messages"], temperature=0, max_tokens=8
        )
        assert reply.choices[0].message.content == "abcdefgh"
    sdk.deployments.delete(deployment)
