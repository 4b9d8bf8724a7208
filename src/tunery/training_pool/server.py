"""A training pool's HTTP routes, which `tunery.schemas.pool_operations` describes."""

import asyncio
import shutil
from pathlib import Path

from aiohttp import web

from tunery.schemas.attempts import CHECKPOINT_FILES
from tunery.schemas.pool_operations import MAX_OPERATION_BYTES
from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool.adapters import Adapters, Caller

WAIT_SECONDS = 1.0  # how long a request waits for its operation to end, or for answers
_NUMBER = "{number:[0-9]{1,18}}"


def application(adapters: Adapters, key: str, max_file_bytes: int) -> web.Application:
    """Return the app. `key` is what tickets are signed with."""

    def caller_of(request: web.Request) -> Caller:
        ticket = Ticket.read(request.headers.get("Authorization", "").removeprefix("Bearer "), key)
        if not (caller := ticket and adapters.caller(ticket)):
            raise web.HTTPUnauthorized(text="The token is not for this replica, or its runner has ended.")
        return caller

    async def operation(request: web.Request) -> web.Response:
        caller = caller_of(request)
        number = int(request.match_info["number"])
        if request.method == "PUT":
            adapters.start(caller, number, await request.read())
        if number != caller.number or not caller.outcome:
            raise web.HTTPConflict(text=f"The adapter's latest operation is number {caller.number}.")
        if request.method == "DELETE":
            caller.adapter.abandoned.set()
        await asyncio.wait([asyncio.wrap_future(caller.outcome)], timeout=WAIT_SECONDS)
        return web.json_response(text=adapters.status(caller).model_dump_json())

    async def put_sampling(request: web.Request) -> web.Response:
        caller = caller_of(request)
        if not adapters.start_sampling(caller, int(request.match_info["number"]), await request.read()):
            latest = caller.samplings.number
            raise web.HTTPConflict(text=f"The adapter's latest sampling is number {latest}, or too many are in flight.")
        return web.Response()

    async def delete_samplings(request: web.Request) -> web.Response:
        samplings = caller_of(request).samplings
        if int(request.match_info["number"]) == samplings.number:  # a late repeat must spare newer samplings
            samplings.abandon()
        return web.Response()

    async def get_answers(request: web.Request) -> web.Response:
        samplings = caller_of(request).samplings
        number = int(request.match_info["number"])
        if news := samplings.next_news(number):
            await asyncio.wait([asyncio.wrap_future(news)], timeout=WAIT_SECONDS)
        if not (reply := samplings.reply(number, adapters.stopping)):
            raise web.HTTPConflict(text=f"Reply number {number} is neither the latest nor the next.")
        return web.json_response(text=reply.model_dump_json())

    async def put_file(request: web.Request) -> web.Response:
        adapter = caller_of(request).adapter
        path = _path_in(adapter.received, request)
        # The runner has fetched what it last saved, and its share of the disk has room for only one checkpoint.
        await asyncio.to_thread(shutil.rmtree, adapter.saved, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            async for chunk in request.content.iter_any():
                if file.tell() + len(chunk) > max_file_bytes:
                    raise web.HTTPRequestEntityTooLarge(max_file_bytes, file.tell() + len(chunk))
                await asyncio.to_thread(file.write, chunk)
        return web.Response()

    async def get_file(request: web.Request) -> web.FileResponse:
        return web.FileResponse(_path_in(caller_of(request).adapter.saved, request))

    app = web.Application(client_max_size=MAX_OPERATION_BYTES)
    for method in ("PUT", "GET", "DELETE"):
        app.router.add_route(method, f"/operations/{_NUMBER}", operation)
    app.router.add_put(f"/samplings/{_NUMBER}", put_sampling)
    app.router.add_delete(f"/samplings/{_NUMBER}", delete_samplings)
    app.router.add_get(f"/answers/{_NUMBER}", get_answers, allow_head=False)
    app.add_routes([web.put("/files/{name}", put_file), web.get("/files/{name}", get_file)])
    return app


def _path_in(folder: Path, request: web.Request) -> Path:
    name = request.match_info["name"]
    if name not in CHECKPOINT_FILES:
        raise web.HTTPNotFound(text="An adapter has no such file.")
    return folder / name
