"""Keeps each version of an adapter that samplings use on the leader's disk, and on the vLLM servers that need it.

vLLM's caches know an adapter by its name and path, so each version has a name and a folder of its own. A server is
given a version only once a request has its turn there. That turn holds an adapter slot, so loading evicts no version
that vLLM is running.
"""

import asyncio
import logging
import shutil
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tunery.training_pool.disk_share import PUBLISHED_VERSIONS
from tunery.training_pool.turns import AbandonedError
from tunery.training_pool.vllm.routing import Router
from tunery.training_pool.vllm.servers import Client, Server

log = logging.getLogger(__name__)
Key = TypeVar("Key")

# vLLM aborts a request some time after its connection closes. Until then it may read the request's adapter from its
# files again, and it dies if they are gone.
ABORT_SECONDS = 60
CHECK_SECONDS = 0.2  # how often a wait looks at whether it has been abandoned


@dataclass(eq=False)
class Version:
    """One state of an adapter's weights, whose folder's name is its name in vLLM."""

    folder: Path
    number: int  # `LoraState.version`, which its answers report
    changes: int  # `LoraState.changes`, which tells it from the adapter's other versions
    router: Router
    samplings: int = 1  # those that use it, at first the one that it was written for
    has_aborted_requests: bool = False
    removal: asyncio.Task[None] | None = None
    is_outdated: bool = False
    has_files: bool = True
    loads: dict[Server, asyncio.Task[None]] = field(default_factory=dict)
    uploads: dict[str, asyncio.Task[None]] = field(default_factory=dict)  # by the relay's URL


class Versions:
    """The versions of all a replica's adapters, at most `max_versions` of each. Only one event loop may use it.

    A removed version whose files stay for aborted requests still counts against its adapter's share of the disk.
    """

    def __init__(self, client: Client, max_versions: int) -> None:
        self._client = client
        self._max_versions = max_versions
        self._max_on_disk = max(max_versions, PUBLISHED_VERSIONS)
        self._of_adapter: dict[str, list[Version]] = {}  # by the adapter's id, the latest last
        self._deletions: set[asyncio.Task[None]] = set()  # the loop itself keeps no task alive

    async def hold_latest(self, adapter_id: str, changes: int, abandoned: threading.Event) -> Version | None:
        """Return the adapter's version with these weights for one more sampling, or None once a new one has room.

        The wait for room always ends, since the samplings that hold the older versions need nothing but vLLM.
        """
        versions = self._of_adapter.setdefault(adapter_id, [])
        if versions and versions[-1].changes == changes:
            versions[-1].samplings += 1
            return versions[-1]
        self._outdate(versions)
        while True:
            versions[:] = [each for each in versions if each.has_files]
            in_vllm = [each for each in versions if not (each.removal and each.removal.done())]
            if len(in_vllm) < self._max_versions and len(versions) < self._max_on_disk:
                return None
            if abandoned.is_set():
                raise AbandonedError
            if removals := [each.removal for each in in_vllm if each.removal]:
                await asyncio.wait(removals, timeout=CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            else:
                await asyncio.sleep(CHECK_SECONDS)

    async def add(self, adapter_id: str, version: Version) -> None:
        """Take the version that was written after `hold_latest` returned None."""
        self._of_adapter[adapter_id].append(version)

    def release(self, version: Version) -> None:
        """Note that a sampling has ended."""
        version.samplings -= 1
        self._remove_if_unused(version)

    async def forget(self, adapter_id: str) -> None:
        """Remove all the versions of an adapter whose samplings have ended."""
        versions = self._of_adapter.pop(adapter_id, [])
        self._outdate(versions)
        await asyncio.gather(*(each.removal for each in versions if each.removal))

    async def load_on(self, server: Server, version: Version) -> None:
        """Make sure that the server has the version."""
        await _once(version.loads, server, lambda: self._load(server, version))

    async def _load(self, server: Server, version: Version) -> None:
        folder = version.folder
        if server.relay_url:  # a node's servers share its copy, and its relay tells them where that is
            await _once(version.uploads, server.relay_url, lambda: self._client.send_files(server, folder))
        await self._client.post(server, "load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})

    def _outdate(self, versions: list[Version]) -> None:
        for version in versions:
            version.is_outdated = True
            self._remove_if_unused(version)

    def _remove_if_unused(self, version: Version) -> None:
        if version.is_outdated and not version.samplings and not version.removal:
            version.removal = asyncio.create_task(self._remove(version))

    async def _remove(self, version: Version) -> None:
        loads = await asyncio.gather(*version.loads.values(), return_exceptions=True)
        loaded_on = [server for server, error in zip(version.loads, loads, strict=True) if not error]
        body = {"lora_name": version.folder.name}
        await _tidy([self._client.post(server, "unload_lora_adapter", body) for server in loaded_on])
        if version.has_aborted_requests:
            deletion = asyncio.create_task(self._delete_files(version, after_seconds=ABORT_SECONDS))
            self._deletions.add(deletion)
            deletion.add_done_callback(self._deletions.remove)
        else:
            await self._delete_files(version)

    async def _delete_files(self, version: Version, after_seconds: float = 0) -> None:
        await asyncio.sleep(after_seconds)
        nodes = {server.relay_url: server for server in version.loads if server.relay_url}
        await _tidy([self._client.remove_files(server, version.folder.name) for server in nodes.values()])
        await asyncio.to_thread(shutil.rmtree, version.folder, ignore_errors=True)
        version.has_files = False


async def _once(tasks: dict[Key, asyncio.Task[None]], key: Key, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Wait for the key's work, starting it unless it is under way or has succeeded. It outlasts a cancelled caller."""
    if key not in tasks or (tasks[key].done() and tasks[key].exception()):
        tasks[key] = asyncio.create_task(work())
    await asyncio.shield(tasks[key])


async def _tidy(requests: list[Coroutine[Any, Any, object]]) -> None:
    """Send requests whose failure fails no sampling. A lost server is found by the next one, or by the watch."""
    for outcome in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(outcome, Exception) and not isinstance(outcome, ConnectionError):
            log.warning("A version of an adapter was not removed: %s", outcome)
