"""Times a quiet tenant's calls alone, and then beside each of a noisy tenant's loads, on SmolLM2-135M-Instruct.

    python -m benchmarks.neighbours [--engine embedded|vllm] [--only PART_OF_A_NAME] [--seconds N]

The target for each call is at most three times its median alone, or one second more. The slowest call is held to it.
"""

import argparse
import importlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.neighbours.scene import Scene
from tests.support import outside as outside_services
from tests.support.server import Server
from tunery.catalog.shipped import SHIPPED
from tunery.weights import model_folder

VLLM = Path(__file__).resolve().parents[2] / "infra/vllm-on-cpu"
CALLS_ALONE = 5
MIN_ROUNDS = 3
_numbers = itertools.count()  # makes each prompt and schema new, so that no cache has it


def chat(scene, **fields):
    messages = [{"role": "user", "content": f"What comes after {next(_numbers)}?"}]
    body = {"model": scene.entry.id, "messages": messages, "max_tokens": 1, **fields}
    scene.quiet.http.post("/v1/chat/completions", json=body, timeout=600).raise_for_status()


def structured_chat(scene):
    name = f"answer{next(_numbers)}"
    schema = {"type": "object", "properties": {name: {"type": "integer"}}, "required": [name]}
    chat(scene, response_format={"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}})


def write_and_read(scene):
    scene.quiet.sdk.keys.revoke(scene.quiet.sdk.keys.create("probe").id)
    scene.quiet.http.get("/v1/fine_tuning/jobs").raise_for_status()


PROBES = {
    "One token": chat,
    "One token with a schema": structured_chat,
    "Two writes and a read": write_and_read,
    "/healthz": lambda scene: scene.quiet.http.get("/healthz").raise_for_status(),
}


def seconds_for(probe, scene):
    started = time.perf_counter()
    probe(scene)
    return time.perf_counter() - started


def measure(scene, load, seconds):
    """Print one line for each probe, and return whether all of them met the target."""
    probes = PROBES | load.probes
    alone = {}
    for name, probe in probes.items():
        probe(scene)
        alone[name] = statistics.median(seconds_for(probe, scene) for _ in range(CALLS_ALONE))
    beside = {name: [] for name in probes}
    with load.running(scene):
        deadline = time.monotonic() + seconds
        rounds = 0
        while rounds < MIN_ROUNDS or time.monotonic() < deadline:
            for name, probe in probes.items():
                beside[name].append(seconds_for(probe, scene))
                time.sleep(0.05)
            rounds += 1
    print(f"\n{load.name}, on {scene.engine} ({rounds} rounds)")
    verdicts = []
    for name, samples in beside.items():
        target = max(3 * alone[name], alone[name] + 1)
        verdicts.append(max(samples) <= target)
        print(
            f"  {name:<26} alone {alone[name]:6.3f} s, beside it: median {statistics.median(samples):6.3f} s, "
            f"slowest {max(samples):6.3f} s, target {target:5.2f} s {'' if verdicts[-1] else 'MISSED'}",
            flush=True,
        )
    return all(verdicts)


def run(engine, loads, seconds, folder):
    entry = SHIPPED[0].model_copy(update={"source": str(model_folder(SHIPPED[0]))})
    with outside_services.running() as outside:
        settings = {"engine": engine, "vllm_command": VLLM, "cold_start_seconds": 500}
        with Server(folder / "data", allowed_destinations=outside.url, **settings) as server:
            quiet = server.tenant("quiet")
            verdicts = []
            for load in loads:
                files = Path(tempfile.mkdtemp(dir=folder))
                scene = Scene(server, engine, entry, quiet, server.tenant("noisy"), outside, files)
                verdicts.append(measure(scene, load, seconds))
    print(f"\nOn {engine}, the target is met beside {sum(verdicts)} of {len(verdicts)} loads.")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--engine", choices=["embedded", "vllm"], help="The default is both.")
    parser.add_argument("--only", action="append", help="Run only the loads whose names contain this.")
    parser.add_argument("--seconds", type=float, default=15, help="How long to time calls beside each load.")
    options = parser.parse_args()
    modules = sorted(Path(__file__).parent.glob("*_loads.py"))
    loads = [load for path in modules for load in importlib.import_module(f"{__package__}.{path.stem}").LOADS]
    loads = [load for load in loads if any(part.lower() in load.name.lower() for part in options.only or [""])]
    for engine in [options.engine] if options.engine else ["embedded", "vllm"]:
        with tempfile.TemporaryDirectory() as folder:
            run(engine, loads, options.seconds, Path(folder))


if __name__ == "__main__":
    main()
