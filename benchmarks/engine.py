"""The embedded engine on SmolLM2-135M-Instruct in float32, with eight rank-16 adapters on every linear layer.

Throughput is for 16 concurrent requests over HTTP, each with a prompt of its own, beside transformers and PEFT
answering the same requests one at a time. Latency is one stream at a time, base and adapter in turn.
"""

import asyncio
import itertools
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import aiohttp
import torch
from peft import LoraConfig, get_peft_model

from tunery.core.catalog import SHIPPED
from tunery.engine.http import KEY_VARIABLE
from tunery.engine.model import load_model

ENTRY = SHIPPED[0]
ADAPTERS = [f"adapter-{number}" for number in range(8)]
REQUESTS, PROMPT_TOKENS, ANSWER_TOKENS, ROUNDS = 16, 64, 48, 3


def prompt(seed):
    """Fresh for each seed, so that no prefix cache helps."""
    return random.Random(seed).sample(range(100, 20_000), PROMPT_TOKENS)


def save_adapters_and_time_peft(folder):
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(load_model(ENTRY).network, config, ADAPTERS[0]).eval()
    for name in ADAPTERS[1:]:
        model.add_adapter(name, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1e-3)
    model.save_pretrained(str(folder))
    tokens, started = 0, time.perf_counter()
    for number in range(REQUESTS):
        model.set_adapter(ADAPTERS[number % len(ADAPTERS)])
        ids = torch.tensor([prompt(f"0/{number}")])
        answer = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=ANSWER_TOKENS)
        tokens += answer.shape[1] - PROMPT_TOKENS
    return tokens / (time.perf_counter() - started)


@asynccontextmanager
async def engine(folder):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = str(reserved.getsockname()[1])
    command = [sys.executable, "-m", "tunery.engine.server", ENTRY.model_dump_json(), "127.0.0.1", port]
    process = await asyncio.create_subprocess_exec(
        *command, env={**os.environ, KEY_VARIABLE: "key"}, stdin=subprocess.DEVNULL
    )
    headers = {"Authorization": "Bearer key"}
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers=headers, raise_for_status=True) as http:
            while process.returncode is None:
                with suppress(aiohttp.ClientConnectionError):
                    await http.get("/health")
                    break
                await asyncio.sleep(0.5)
            for name in ADAPTERS:
                await http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder / name)})
            yield http
    finally:
        process.terminate()
        await process.wait()


async def token_times(http, model, seed):
    body = {"model": model, "prompt": prompt(seed), "max_tokens": ANSWER_TOKENS, "temperature": 0, "stream": True}
    async with http.post("/v1/completions", json=body) as response:
        return [time.perf_counter() async for line in response.content if line.startswith(b"data: {")]


async def throughput(http, round_number):
    started = time.perf_counter()
    requests = [token_times(http, ADAPTERS[n % len(ADAPTERS)], f"{round_number}/{n}") for n in range(REQUESTS)]
    return sum(map(len, await asyncio.gather(*requests))) / (time.perf_counter() - started)


async def milliseconds_between_tokens(http):
    gaps = {ENTRY.id: [], ADAPTERS[0]: []}
    for seed, model in itertools.product(range(2 * ROUNDS), gaps):
        gaps[model] += [end - start for start, end in itertools.pairwise(await token_times(http, model, seed))]
    return [1000 * statistics.median(each) for each in gaps.values()]


async def main(folder):
    peft = save_adapters_and_time_peft(folder)
    async with engine(folder) as http:
        ours = statistics.median([await throughput(http, number) for number in range(ROUNDS)])
        base, adapter = await milliseconds_between_tokens(http)
    print(f"Tokens a second: transformers + PEFT {peft:.1f}, embedded engine {ours:.1f} ({ours / peft:.1f}x)")
    print(f"Between tokens: base {base:.1f} ms, adapter {adapter:.1f} ms ({adapter / base - 1:+.0%})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
