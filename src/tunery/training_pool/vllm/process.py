"""Starts the vLLM servers of one node of a training pool, and proves that each applies adapters.

Each of the samplers' replicas is a server of its own, and `--data-parallel-size` is not used. vLLM advises the same for
dense models. With that option, adapters can be loaded at run time only if one API process serves all the engines. A
mixture of experts has its experts divided among the engines, which must then take every step together, also across
nodes. And vLLM would spread a prompt's answers by load alone, so that each engine prefilled the prompt again.
"""

import os
import resource
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil

from tunery.engine.card import ALLOCATOR
from tunery.engine.replica.adapter_proof import ignored_kinds
from tunery.engine.replica.commands import vllm_environment
from tunery.engine.replica.processes import kill_tree
from tunery.schemas.attempts import TrainingPoolSpec
from tunery.schemas.models import CatalogEntry
from tunery.schemas.pool_layouts import PoolLayout
from tunery.training_pool.vllm.sizes import Sizes, server_command
from tunery.weights import model_folder, trained_modules

START_SECONDS = 1200
# These describe the learner's process group. vLLM's workers form a group of their own.
_LEARNERS_VARIABLES = [
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_*", "NCCL_COMM_ID"),
    *("TORCHELASTIC_*", "TORCH_NCCL_*"),
]


class NotStartedError(Exception):
    """The training pool's vLLM cannot be used. The message is for the tenant."""


@dataclass(frozen=True)
class RunningVllm:
    """A vLLM server on this node. It listens only on the loopback address."""

    url: str
    headers: dict[str, str]
    process: psutil.Popen


Launched = list[Future[RunningVllm]]  # each is set once its server has passed the proof


@contextmanager
def launch(spec: TrainingPoolSpec, layout: PoolLayout, node: int, sizes: Sizes) -> Iterator[Launched]:
    """Start all the node's servers without waiting for them, and stop them when the block ends."""
    _allow_many_connections()
    replicas = gpus_of_servers(layout, node)
    # The processes are killed first, and that ends the threads that still wait for them.
    with ThreadPoolExecutor(max(1, len(replicas))) as threads, ExitStack() as processes:
        launched: Launched = []
        for gpus in replicas:
            try:
                vllm = processes.enter_context(_started(spec, sizes, gpus))
                launched.append(threads.submit(_proved, vllm, spec.base_model))
            except NotStartedError as error:
                launched.append(Future())
                launched[-1].set_exception(error)
        yield launched


def wait_for(launched: Launched, on_progress: Callable[[], None]) -> list[RunningVllm]:
    """Return the servers once all are ready. Raise `NotStartedError` as soon as one cannot be used."""
    while True:
        on_progress()
        done, waiting = wait(launched, 0.2, FIRST_EXCEPTION)
        for server in done:
            server.result()
        if not waiting:
            return [server.result() for server in launched]


def gpus_of_servers(layout: PoolLayout, node: int) -> list[range | None]:
    """Return the GPUs of each of a node's servers. None stands for a share of the leader's GPU."""
    if not layout.sampler_replicas:
        return [None] if node == 0 else []
    gpus = layout.sampler_gpus_on(node)
    size = layout.tensor_parallel
    return [gpus[first : first + size] for first in range(0, len(gpus), size)]


def server_environment(inherited: Mapping[str, str], device: str, gpus: range | None) -> dict[str, str]:
    """Return the variables that a server inherits, changed so that it sees only its own GPUs."""
    variables = {
        name: value
        for name, value in inherited.items()
        if not any(fnmatchcase(name, pattern) for pattern in _LEARNERS_VARIABLES)
    }
    if gpus is None:
        return variables
    if device == "cpu":  # vLLM would pin each worker to a NUMA node of its own, and refuse to start with too few
        return {"VLLM_CPU_OMP_THREADS_BIND": "nobind", **variables}
    listed = variables.get("CUDA_VISIBLE_DEVICES")
    visible = [str(index) for index in range(gpus.stop)] if listed is None else listed.replace(",", " ").split()
    if len(visible) < gpus.stop:
        raise NotStartedError("The training pool's vLLM did not start, because one of its GPUs is missing.")
    # The learner's allocator setting is left out. Tensor-parallel workers share memory by CUDA IPC, which it breaks.
    variables = {name: value for name, value in variables.items() if ALLOCATOR.get(name) != value}
    return variables | {"CUDA_VISIBLE_DEVICES": ",".join(visible[index] for index in gpus)}


@contextmanager
def _started(spec: TrainingPoolSpec, sizes: Sizes, gpus: range | None) -> Iterator[RunningVllm]:
    # The socket stays bound, so that nothing else is given its port while vLLM loads. vLLM can bind it too.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        key = secrets.token_urlsafe()
        command = server_command(spec, sizes, len(gpus) if gpus else 1, port)
        variables = server_environment(os.environ, spec.base_model.hardware.device, gpus) | vllm_environment(key)
        try:
            process = psutil.Popen(command, env=variables)
        except FileNotFoundError:
            raise NotStartedError("The training pool's vLLM did not start, because it is not installed.") from None
        try:
            yield RunningVllm(f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {key}"}, process)
        finally:
            kill_tree(process)


def _proved(vllm: RunningVllm, entry: CatalogEntry) -> RunningVllm:
    with httpx.Client(base_url=vllm.url, headers=vllm.headers, timeout=START_SECONDS, trust_env=False) as http:
        _wait_until_ready(vllm.process, http)
        _require_adapters(http, entry)
    return vllm


def _wait_until_ready(process: psutil.Popen, http: httpx.Client) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if http.get("/health", timeout=5).is_success:
                return
        time.sleep(0.2)
    raise NotStartedError("The training pool's vLLM did not start, perhaps because it ran out of memory.")


def _require_adapters(http: httpx.Client, entry: CatalogEntry) -> None:
    """Raise unless vLLM applies adapters. Otherwise it would sample from the base model, whatever the job learned."""
    try:
        with TemporaryDirectory(dir=Path.cwd()) as work:
            ignored = ignored_kinds(http, trained_modules(model_folder(entry)), Path(work))
    except httpx.HTTPError:
        raise NotStartedError("The training pool's vLLM failed on its first adapter.") from None
    if ignored:
        raise NotStartedError(f"The training pool's vLLM does not apply adapters to {', '.join(sorted(ignored))}.")


def _allow_many_connections() -> None:
    """Raise the limit on open files, which is often 1,024. Each answer in progress has a connection of its own."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # some systems report a higher limit than they grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
