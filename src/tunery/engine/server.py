"""The embedded engine: the part of vLLM's HTTP protocol that the gateway and the agent use."""

import asyncio
import json
import os
import sys
from pathlib import Path

from aiohttp import web

from tunery.engine.decoder import Sampling
from tunery.engine.http import KEY_VARIABLE, application, error_response
from tunery.engine.lora import NO_ADAPTER, Lora, LoraSwitch
from tunery.engine.model import LoadedModel, load_model
from tunery.engine.replies import Reply
from tunery.engine.scheduler import Generation, Scheduler
from tunery.schemas.base import InvalidInputError
from tunery.schemas.inference import ChatRequest, CompletionRequest, StreamOptions
from tunery.schemas.models import CatalogEntry

MAX_REQUESTS = 256


class Engine:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._switch = LoraSwitch(model.network)
        self._scheduler = Scheduler(self._switch, model.entry.hardware.sampling_tokens)
        self._adapters: dict[str, Lora] = {model.entry.id: NO_ADAPTER}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/load", self._load),
            web.post("/v1/chat/completions", self._generate),
            web.post("/v1/completions", self._generate),
            web.post("/v1/load_lora_adapter", self._load_adapter),
            web.post("/v1/unload_lora_adapter", self._unload_adapter),
        ]

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _load(self, _: web.Request) -> web.Response:
        return web.json_response({"server_load": self._scheduler.load})

    async def _load_adapter(self, http: web.Request) -> web.Response:
        body = await http.json()
        if body["lora_name"] in self._adapters:
            return error_response(400, f"The lora adapter '{body['lora_name']}' has already been loaded.")
        self._adapters[body["lora_name"]] = await asyncio.to_thread(self._switch.read, Path(body["lora_path"]))
        return web.Response(text="Success")

    async def _unload_adapter(self, http: web.Request) -> web.Response:
        name = (await http.json())["lora_name"]
        if not self._adapters.get(name):
            return error_response(404, f"The lora adapter '{name}' cannot be found.")
        del self._adapters[name]
        return web.Response(text="Success")

    async def _generate(self, http: web.Request) -> web.StreamResponse:
        kind: type[ChatRequest | CompletionRequest] = ChatRequest if "/chat/" in http.path else CompletionRequest
        request = kind.model_validate_json(await http.read())
        if (lora := self._adapters.get(request.model)) is None:
            return error_response(404, f"The model `{request.model}` does not exist.", "model")
        if self._scheduler.load >= MAX_REQUESTS:
            return error_response(503, "The engine's queue is full.")
        prompts = await asyncio.to_thread(self._prompts, request)
        rows = [prompt for prompt in prompts for _ in range(request.n)]
        generation = Generation(self._model, lora, rows, self._sampling(request, rows), request.stop)
        reply = Reply(request, prompts, self._model.tokenizer)
        self._scheduler.submit(generation)
        try:
            if request.stream:
                return await _stream(http, generation, reply, request.stream_options or StreamOptions())
            async for pieces in generation.steps():
                for piece in pieces:
                    reply.add(piece)
            return web.json_response(reply.whole())
        finally:
            generation.over = True  # reached when the client leaves, too

    def _prompts(self, request: ChatRequest | CompletionRequest) -> list[list[int]]:
        tokenizer = self._model.tokenizer
        if isinstance(request, ChatRequest):
            return [tokenizer.render(request.messages)]
        prompts = [tokenizer.encode(p) if isinstance(p, str) else p for p in request.prompts]
        vocabulary = self._model.network.config.vocab_size
        if not all(prompt and min(prompt) >= 0 and max(prompt) < vocabulary for prompt in prompts):
            raise InvalidInputError(f"prompt: must not be empty, and token ids must be below {vocabulary}", "prompt")
        return prompts

    def _sampling(self, request: ChatRequest | CompletionRequest, rows: list[list[int]]) -> Sampling:
        if isinstance(request, ChatRequest):
            asked, top, param = (request.max_completion_tokens or request.max_tokens, request.top_logprobs, "messages")
        else:
            asked, top, param = request.max_tokens, request.logprobs or 0, "prompt"
        entry, length = self._model.entry, max(map(len, rows))
        context = min(entry.context_length, entry.hardware.sampling_tokens // len(rows))
        if length + (asked or 1) > context:
            shared = f" for each of {len(rows)} choices" if context < entry.context_length else ""
            raise InvalidInputError(
                f"This model's maximum context length is {context} tokens{shared}, but the prompt has {length} and "
                f"the answer may take {asked or 1}. Shorten the prompt or lower max_tokens.",
                param,
            )
        return Sampling(
            max_tokens=asked or context - length,
            temperature=request.temperature,
            top_p=request.top_p,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            seed=request.seed,
            top_logprobs=top,
        )


async def _stream(
    http: web.Request, generation: Generation, reply: Reply, options: StreamOptions
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(http)
    async for pieces in generation.steps():
        for piece in pieces:
            reply.add(piece)
            chunk = reply.chunk(piece)
            if options.include_usage and options.continuous_usage_stats:
                chunk["usage"] = reply.usage()
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
    if options.include_usage:
        await response.write(f"data: {json.dumps(reply.usage_chunk())}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response


def main(entry: str, host: str, port: str) -> None:
    app = application(os.environ[KEY_VARIABLE])
    app.add_routes(Engine(load_model(CatalogEntry.model_validate_json(entry))).routes())
    web.run_app(app, host=host, port=int(port), handler_cancellation=True, access_log=None, print=None)


if __name__ == "__main__":
    main(*sys.argv[1:])
