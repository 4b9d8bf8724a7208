"""What needs several cards: a check of each, and a training pool's replica on all of them, in each kind of layout.

On a CPU a process stands for each card, and gloo for NCCL.
"""

import os
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from safetensors.torch import load_file

from benchmarks.gpu_check.errors import MEMORY_TOLERANCE, TOLERANCE, gradient_error
from tunery.memory.budget import Capacity, DoesNotFitError, format_bytes
from tunery.memory.demand import TrainingDemand
from tunery.memory.footprints import GIB, PROCESS_BYTES
from tunery.memory.training import plan_training
from tunery.schemas import pool_operations as wire
from tunery.schemas.attempts import OPTIMIZER_STATE, SoleJob, TrainingPoolSpec
from tunery.schemas.cards import Card
from tunery.schemas.pool_layouts import ONE_GPU, PoolGpus

LIMIT_SECONDS = 1200  # for each card's check, and for each layout
MAX_SHARE = 0.6  # of the base's weights, on a sharded rank
KEPT_BYTES = 2 * GIB  # what this process may go on holding of the first card
PACKAGES = ("aiohttp", "psutil", "setproctitle")  # which a replica needs, and the rest of the check does not


def find_cards(visible, limit):
    """Return the ids of the cards to use. `visible` is CUDA_VISIBLE_DEVICES as the check was started with it."""
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment |= {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    described = subprocess.check_output([sys.executable, "-m", "tunery.engine.card"], env=environment)
    count = Card.model_validate_json(described).count
    return (visible.split(",")[:count] if visible else list(map(str, range(count))))[:limit]


def installed_vllm():
    """Return the vLLM that `tunery install-vllm` has installed, or else one on the path."""
    return shutil.which("vllm", path=os.pathsep.join([f"{sys.prefix}/vllm/bin", *os.get_exec_path()]))


def check(case, cards, vllm):
    """Print the figures, and return what failed."""
    if len(cards) < 2:
        how = "only one card is in use" if case.device == "cuda" else "--ranks was not given"
        print(f"\nSkipped, since {how}: several ranks, NCCL, and samplers with cards of their own.")
        return []
    failures = _check_other_cards(case, cards)
    if missing := [name for name in PACKAGES if not find_spec(name)]:
        print(f"\nSkipped: a replica on several cards, which needs {' and '.join(missing)}.")
        return failures
    count = len(cards)
    print(f"\nA training pool's replica on {count} {'cards, over NCCL' if case.device == 'cuda' else 'processes'}")
    layouts = {
        "Replicated": PoolGpus(per_node=count, for_samplers=0),
        "Sharded": PoolGpus(per_node=count, for_samplers=0, always_shard=True),
    }
    if vllm:
        layouts["Samplers"] = PoolGpus(per_node=count, for_samplers=count // 2, sampler_replicas=count // 2)
    if vllm and count >= 4:
        layouts["Tensor parallel"] = PoolGpus(per_node=count, for_samplers=2, sampler_replicas=1)
    failures += _check_layouts(case, cards, layouts, vllm and str(Path(shutil.which(vllm) or vllm).absolute()))
    if not vllm:
        print("Skipped: samplers with cards of their own, which need vLLM. Name it with --vllm.")
    elif count < 4:
        print("Skipped: vLLM's tensor parallelism, which is tried on four cards or more.")
    if case.device == "cpu":
        print("Skipped: NCCL. The processes used gloo.")
    print("Skipped: several nodes. This check uses one machine.")
    return failures


def _check_other_cards(case, cards):
    """Compare a small model's sampler and learner with the plain code, on all the further cards at once."""
    arguments = ["benchmarks.gpu_check", "--small", "--precision", case.precision]
    arguments += ["--cpu"] if case.device == "cpu" else []

    def run(number):
        return _run(arguments, cards[number : number + 1], case.folder / f"card-{number}.log")

    failures = []
    with ThreadPoolExecutor(len(cards)) as threads:
        for number, (has_passed, output) in enumerate(threads.map(run, range(1, len(cards))), 1):
            print(f"\nCard {number}: {output.strip()}", flush=True)
            failures += [] if has_passed else [f"card {number}"]
    return failures


def _check_layouts(case, cards, layouts, vllm):
    alone = _run_replica(case, "One rank", _spec(case, ONE_GPU, None), cards[:1])
    if not alone:
        return ["the replica with one rank"]
    failures = []
    for name, gpus in {"One rank": ONE_GPU, **layouts}.items():
        spec = _spec(case, gpus, vllm if gpus.for_samplers else None)
        demand = TrainingDemand.of(case.entry, case.model, spec.sole_job)
        try:
            plan = plan_training(demand, Capacity(spec.memory_bytes, pool=gpus), bool(spec.vllm_command))
        except DoesNotFitError as error:
            print(f"\nSkipped: the layout {name.lower()}. {error.message}")
            continue
        outcome = alone if gpus == ONE_GPU else _run_replica(case, name, spec, cards)
        problems = _report(case, name, plan, *outcome, *alone) if outcome else ["the replica"]
        failures += [f"{problem} ({name.lower()})" for problem in problems]
    print()
    return failures


def _report(case, name, plan, found, gradient, alone, lone_gradient):
    """Print one layout's figures beside those of one rank, and return what failed."""
    error = gradient_error(gradient, lone_gradient)
    shares = [held / alone.weight_bytes[0] for held in found.weight_bytes]
    # On a CPU, only the whole process can be measured. That depends on the build of torch, and decides nothing.
    planned = plan.peak_bytes + (PROCESS_BYTES["cpu"] if case.device == "cpu" else 0)
    seconds = found.sampling_seconds + found.learning_seconds
    speed = (alone.sampling_seconds + alone.learning_seconds) / seconds
    warnings = [notice.message for notice in found.notices if notice.key == "no-vllm"]
    print(f"\n{name}.", *filter(None, [found.layout.explanation, *warnings]))
    print(f"  The update is {error:.1e} from one rank's, and the sampler {found.sampler_error:.1e} from the learner.")
    print(f"  The ranks hold {', '.join(f'{share:.0%}' for share in shares)} of the weights.")
    print(f"  Their peaks are {', '.join(map(format_bytes, found.peak_bytes))}, of {format_bytes(planned)} planned.")
    print(
        f"  A step samples for {found.sampling_seconds:.2f} s and learns for {found.learning_seconds:.2f} s, "
        f"which is {speed:.1f}x as fast as on one.",
        flush=True,
    )
    problems = {
        "the update": not error <= TOLERANCE[case.precision],
        "the sampler's values": not found.sampler_error <= TOLERANCE[case.precision],
        "the shares of the weights": name == "Sharded" and max(shares) > MAX_SHARE,
        "the memory": case.device == "cuda" and max(found.peak_bytes) > planned * (1 + MEMORY_TOLERANCE),
        "vLLM": warnings or found.layout.sampler_replicas != plan.layout.sampler_replicas,
    }
    return [problem for problem, has_failed in problems.items() if has_failed]


def _spec(case, gpus, vllm):
    job = SoleJob(
        method="reinforcement",
        hyperparameters=case.settings,
        longest_prompt=case.prompt_tokens,
        open_ended=False,
        warm_start=True,
    )
    room = case.capacity.bytes - KEPT_BYTES
    key = os.urandom(16).hex()
    return TrainingPoolSpec(
        base_model=case.entry, key=key, vllm_command=vllm, memory_bytes=room, sole_job=job, gpus=gpus
    )


def _run_replica(case, name, spec, cards):
    """Return what the replica found, and its gradient. If it failed, print why and return None."""
    from benchmarks.gpu_check import replica  # which needs PACKAGES

    draw = random.Random(0)
    data = [
        replica.datum(
            prompt,
            draw.choices(range(case.model.vocabulary), k=case.answer_tokens),
            weights=[(-1) ** row] * case.answer_tokens,
        )
        for number, prompt in enumerate(case.prompts)
        for row in range(case.group_size - number % 3)  # so that the ranks' work is uneven
    ]
    prompts = [wire.Prompt(token_ids=prompt, count=case.group_size) for prompt in case.prompts]
    work = replica.Work(
        spec=spec,
        adapter=case.adapter,
        sample=wire.Sample(prompts=prompts, max_tokens=case.answer_tokens, seed=0),
        learn=wire.ForwardBackward(data=data, loss=wire.TokenLoss(name="cross_entropy")),
    )
    folder = case.folder / name.lower().replace(" ", "-")
    folder.mkdir()
    (folder / "work.json").write_text(work.model_dump_json())
    has_passed, output = _run([replica.__name__, folder], cards, folder / "log")
    if not has_passed:
        print(f"\n{name}. The replica failed. Its last output:\n{output[-4000:]}", flush=True)
        return None
    state = load_file(folder / "adapter" / OPTIMIZER_STATE)
    gradient = {key: moment for key, moment in state.items() if key.endswith("exp_avg")}
    return replica.Found.model_validate_json((folder / "found.json").read_bytes()), gradient


def _run(arguments, cards, log):
    """Run a module on these cards, and leave none of its processes behind. Return whether it passed, and its output."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(filter(None, cards))}
    with log.open("w") as output:
        command = [sys.executable, "-m", *arguments]
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    note = ""
    try:
        process.wait(LIMIT_SECONDS)
    except subprocess.TimeoutExpired:
        note = f"\nIt was stopped after {LIMIT_SECONDS} seconds."
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.wait() == 0, log.read_text(errors="replace") + note
