"""The clients. Both read TUNERY_BASE_URL, TUNERY_API_KEY and TUNERY_TENANT for what they are not given.

`tenant` is for an operator, who acts for that tenant with the admin key.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Self, Unpack

import httpx

from tunery.sdk import chat as chats
from tunery.sdk import resources
from tunery.sdk.chat import ChatOptions, Messages
from tunery.sdk.resources import AnyTransport, Operation, Resource
from tunery.sdk.transport import AsyncTransport, Transport, client_options


class _Client(Resource[AnyTransport]):
    chat = Operation(chats.chat)

    def __init__(self, transport: AnyTransport) -> None:
        self._transport = transport
        self.files: resources.Files[AnyTransport] = resources.Files(transport)
        self.jobs: resources.Jobs[AnyTransport] = resources.Jobs(transport)
        self.trainers: resources.Trainers[AnyTransport] = resources.Trainers(transport)
        self.graders: resources.Graders[AnyTransport] = resources.Graders(transport)
        self.environments: resources.Environments[AnyTransport] = resources.Environments(transport)
        self.endpoints: resources.Endpoints[AnyTransport] = resources.Endpoints(transport)
        self.evaluations: resources.Evaluations[AnyTransport] = resources.Evaluations(transport)
        self.promotions: resources.Promotions[AnyTransport] = resources.Promotions(transport)
        self.models: resources.Models[AnyTransport] = resources.Models(transport)
        self.adapters: resources.Adapters[AnyTransport] = resources.Adapters(transport)
        self.aliases: resources.Aliases[AnyTransport] = resources.Aliases(transport)
        self.traffic: resources.Traffic[AnyTransport] = resources.Traffic(transport)
        self.schedules: resources.Schedules[AnyTransport] = resources.Schedules(transport)
        self.deployments: resources.Deployments[AnyTransport] = resources.Deployments(transport)
        self.pools: resources.Pools[AnyTransport] = resources.Pools(transport)
        self.keys: resources.Keys[AnyTransport] = resources.Keys(transport)
        self.usage: resources.Usage[AnyTransport] = resources.Usage(transport)
        self.billing: resources.Billing[AnyTransport] = resources.Billing(transport)
        self.prices: resources.Prices[AnyTransport] = resources.Prices(transport)
        self.webhooks: resources.Webhooks[AnyTransport] = resources.Webhooks(transport)
        self.tenants: resources.Tenants[AnyTransport] = resources.Tenants(transport)


class Tunery(_Client[Transport]):
    def __init__(
        self,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        tenant: str | None = None,
        timeout: float = 600,
    ) -> None:
        super().__init__(Transport(httpx.Client(**client_options(base_url, api_key, timeout, tenant))))

    def stream_chat(self, model: str, messages: Messages, **options: Unpack[ChatOptions]) -> Iterator[str]:
        """The answer's text, piece by piece."""
        for line in self._transport.lines(chats.chat_request(model, messages, options, stream=True)):
            if text := chats.streamed_text(line):
                yield text

    def close(self) -> None:
        self._transport.http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncTunery(_Client[AsyncTransport]):
    def __init__(
        self,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        tenant: str | None = None,
        timeout: float = 600,
    ) -> None:
        super().__init__(AsyncTransport(httpx.AsyncClient(**client_options(base_url, api_key, timeout, tenant))))

    async def stream_chat(self, model: str, messages: Messages, **options: Unpack[ChatOptions]) -> AsyncIterator[str]:
        """The answer's text, piece by piece."""
        async with aclosing(self._transport.lines(chats.chat_request(model, messages, options, stream=True))) as lines:
            async for line in lines:
                if text := chats.streamed_text(line):
                    yield text

    async def close(self) -> None:
        await self._transport.http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
