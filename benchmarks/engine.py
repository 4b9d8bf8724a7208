"""The embedded engine on SmolLM2-135M-Instruct in float32, with eight rank-16 adapters on every linear layer.

Throughput is for 16 concurrent requests over HTTP, each with a prompt of its own, beside vLLM's CPU build, and
beside transformers and PEFT answering the same requests one at a time.
Latency is one stream at a time, base and adapter in turn.
"""

import asyncio
import itertools
import json
import os
import random
import socket
import statistics
import sys
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import aiohttp
import psutil
import torch
from peft import LoraConfig, get_peft_model

from tunery.catalog.shipped import SHIPPED
from tunery.core.compute.local import DEFAULTS
from tunery.engine.model import load_model
from tunery.engine.replica.commands import engine_command, engine_environment
from tunery.schemas.attempts import EngineSpec

ENTRY = SHIPPED[0]
VLLM = str(Path(__file__).resolve().parents[1] / "infra/vllm-on-cpu")
ADAPTERS = [f"adapter-{number}" for number in range(8)]
REQUESTS = 16
PROMPT_TOKENS = 64
ANSWER_TOKENS = 48
ROUNDS = 3


def prompt(seed):
    """Return random token ids. Each seed gives a different prompt, so that no prefix cache helps."""
    return random.Random(seed).sample(range(100, 20_000), PROMPT_TOKENS)


def save_adapters_and_time_peft(folder):
    """Save random adapters into `folder`, and return the tokens a second that PEFT generates with them."""
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(load_model(ENTRY).network, config, ADAPTERS[0]).eval()
    for name in ADAPTERS[1:]:
        model.add_adapter(name, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1e-3)
    model.save_pretrained(str(folder))
    tokens = 0
    started = time.perf_counter()
    for number in range(REQUESTS):
        model.set_adapter(ADAPTERS[number % len(ADAPTERS)])
        ids = torch.tensor([prompt(f"0/{number}")])
        answer = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=ANSWER_TOKENS)
        tokens += answer.shape[1] - PROMPT_TOKENS
    return tokens / (time.perf_counter() - started)


@asynccontextmanager
async def engine(kind, folder):
    """Start an engine with the adapters loaded, and yield an HTTP session for it."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    spec = EngineSpec(base_model=ENTRY, engine=kind, vllm_command=VLLM, api_key="key", max_adapters=len(ADAPTERS))
    # vLLM pads every adapter to its largest rank, so it gets the setting that suits these.
    command = engine_command(spec, "127.0.0.1", port, folder) + (["--max-lora-rank", "16"] if kind == "vllm" else [])
    with (folder / f"{kind}.log").open("w") as log:
        process = await asyncio.create_subprocess_exec(
            *command, env={**DEFAULTS, **os.environ, **engine_environment(spec)}, stdout=log, stderr=log
        )
    headers = {"Authorization": "Bearer key"}
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers=headers, raise_for_status=True) as http:
            while process.returncode is None:
                with suppress(aiohttp.ClientConnectionError):
                    await http.get("/health")
                    break
                await asyncio.sleep(0.5)
            else:
                sys.exit((folder / f"{kind}.log").read_text()[-3000:])
            for name in ADAPTERS:
                await http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder / name)})
            yield http
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


def request(model, seed):
    return {"model": model, "prompt": prompt(seed), "max_tokens": ANSWER_TOKENS, "temperature": 0, "stream": True}


async def tokens_streamed(http, model, seed):
    body = {**request(model, seed), "stream_options": {"include_usage": True}}
    async with http.post("/v1/completions", json=body) as response:
        chunks = [line async for line in response.content if line.startswith(b"data: {")]
    return json.loads(chunks[-1][6:])["usage"]["completion_tokens"]


async def throughput(http, round_number):
    """Return the tokens a second, and how many cores the machine kept busy."""
    psutil.cpu_percent()
    started = time.perf_counter()
    requests = [tokens_streamed(http, ADAPTERS[n % len(ADAPTERS)], f"{round_number}/{n}") for n in range(REQUESTS)]
    tokens = sum(await asyncio.gather(*requests))
    return tokens / (time.perf_counter() - started), psutil.cpu_percent() / 100 * psutil.cpu_count()


async def milliseconds_between_tokens(http):
    gaps = {ENTRY.id: [], ADAPTERS[0]: []}
    for seed, model in itertools.product(range(2 * ROUNDS), gaps):
        async with http.post("/v1/completions", json=request(model, seed)) as response:
            times = [time.perf_counter() async for line in response.content if line.startswith(b"data: {")]
        gaps[model] += [end - start for start, end in itertools.pairwise(times)]
    return [1000 * statistics.median(model_gaps) for model_gaps in gaps.values()]


async def main(folder):
    speeds = {"transformers + PEFT": save_adapters_and_time_peft(folder)}
    print(f"transformers + PEFT: {speeds['transformers + PEFT']:.1f} tokens a second")
    for kind in ("vllm", "embedded"):
        async with engine(kind, folder) as http:
            speeds[kind], cores = statistics.median_low([await throughput(http, number) for number in range(ROUNDS)])
            print(f"{kind}: {speeds[kind]:.1f} tokens a second, with {cores:.1f} cores busy")
            if kind == "embedded":
                base, adapter = await milliseconds_between_tokens(http)
                print(f"Between tokens: base {base:.1f} ms, adapter {adapter:.1f} ms ({adapter / base - 1:+.0%})")
    embedded_speed = speeds.pop("embedded")
    print(
        "The embedded engine is",
        " and ".join(f"{embedded_speed / speed:.1f}x {name}" for name, speed in speeds.items()),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
