"""A middleware for a vLLM that serves gpt-oss. vLLM's own Python imports this file, so it cannot import Tunery."""

from typing import Any


class PlainChat:
    """Has vLLM render gpt-oss's chats with the chat template, and return the answers' text unparsed.

    For this one architecture, vLLM uses OpenAI's harmony library instead, and has no option to turn that off. Its
    prompts would differ from those of training, and it would download a vocabulary on the first request.
    """

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http":  # vLLM makes these objects after its middleware
            state = scope["app"].state
            state.online_renderer.use_harmony = False
            state.online_renderer.parser = None
            state.openai_serving_chat.parser_cls = None
        await self._app(scope, receive, send)
