"""Runs plans for `Tunery`, blocking the calling thread."""

import time
from collections.abc import Iterator
from contextlib import closing

import httpx

from tunery.sdk.errors import TuneryError
from tunery.sdk.transport.http import Exchange, reading_reply
from tunery.sdk.transport.plans import Callback, Effect, Finished, Pause, Plan, Request, T, advance


class Transport:
    def __init__(self, http: httpx.Client) -> None:
        self.http = http

    def run(self, plan: Plan[T]) -> T:
        """Perform the plan's effects until it finishes, and return its result.

        If an effect fails with a TuneryError, the error is thrown into the plan, which may catch it.
        """
        outcome: bytes | TuneryError | None = None
        with closing(plan):
            while True:
                step = advance(plan, outcome)
                if isinstance(step, Finished):
                    return step.result
                try:
                    outcome = self._perform(step)
                except TuneryError as error:
                    outcome = error

    def lines(self, request: Request) -> Iterator[str]:
        """Send the request, and yield the lines of the reply as they arrive."""
        with closing(self._send(request, stream=True)) as response, reading_reply(self.http):
            yield from response.iter_lines()

    def _perform(self, effect: Effect) -> bytes:
        if isinstance(effect, Pause):
            time.sleep(effect.seconds)
        elif isinstance(effect, Callback):
            effect.function(effect.argument)
        elif effect.on_line:
            for line in self.lines(effect):
                effect.on_line(line)
        elif effect.save_to:
            with closing(self._send(effect, stream=True)) as response, reading_reply(self.http):
                effect.save_to.writelines(response.iter_bytes())
        else:
            return self._send(effect, stream=False).content
        return b""

    def _send(self, request: Request, stream: bool) -> httpx.Response:
        exchange = Exchange(self.http, request)
        while True:
            try:
                response = self.http.send(exchange.build(), stream=stream)
                if response.is_success:
                    return response
                response.read()
                time.sleep(exchange.delay_after(response))
            except httpx.TransportError as error:
                time.sleep(exchange.delay_after(error))
