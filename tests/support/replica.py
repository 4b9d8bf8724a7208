"""A training pool's real server, in this process and with no control plane."""

import asyncio
import threading
from concurrent.futures import Future

from aiohttp import web

from tunery.runner.pool_client import PoolClient
from tunery.schemas.attempts import PoolAccess
from tunery.schemas.pool_operations import Create
from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool.adapters import Adapters
from tunery.training_pool.embedded_sampler import EmbeddedSampler
from tunery.training_pool.meter import Account, Meter
from tunery.training_pool.operations import Pool
from tunery.training_pool.sampling.types import Sampling, rows_of
from tunery.training_pool.server import application
from tunery.training_pool.turns import Turns

KEY = "the replica's key"


def start_sampling(adapter, request, abandoned=None):
    """Start a sampling on a pool's `Adapter`, with no server. Return a future of all its answers."""
    answers = {}
    future = Future()

    def end(error):
        future.set_exception(error) if error else future.set_result([answers[row] for row in sorted(answers)])

    account = Account(adapter.ticket.adapter_id, request.step)
    abandoned = abandoned or adapter.abandoned
    adapter.start_sampling(Sampling(request, rows_of(request), account, abandoned, answers.__setitem__, end))
    return future


class Replica:
    def __init__(self, model, folder, sampler=lambda model, _: EmbeddedSampler(model), **options):
        meter = Meter()
        self.model = model
        self.pool = Pool(model, sampler(model, meter), meter, Turns(meter), **options)
        self.reports = []
        self.faults = []
        self._clients = []
        self.adapters = Adapters(self.pool, folder, self._report, self.faults.append)
        self._loop = asyncio.new_event_loop()
        self._runner = web.AppRunner(application(self.adapters, KEY, 2**20))
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def token(self, name, tenant=None):
        return Ticket(name, tenant or name).signed(KEY)

    def connect(self, name, tenant=None, on_progress=lambda: None):
        client = PoolClient(PoolAccess(url=self.url, token=self.token(name, tenant)), on_progress)
        self._clients.append(client)
        return client

    def adapter(self, name, start=None, **options):
        """Return the client of a new adapter, whose tenant has the same name."""
        client = self.connect(name)
        client.create(Create(**{"rank": 4, "alpha": 8, "seed": 0, "warm_start": bool(start)} | options), start)
        return client

    def close(self):
        self.adapters.drop(list(self.adapters.report().shares))
        # A client that still awaits a sampling's end would otherwise call the closed port throughout later tests.
        for client in self._clients:
            client.abandon_samplings()
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _report(self):
        self.reports.append(self.adapters.report())
