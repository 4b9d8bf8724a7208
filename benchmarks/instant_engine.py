#!/usr/bin/env python3
"""A stand-in for vLLM that answers at once and uses almost no CPU. Of `vllm serve`'s arguments it reads `--port`."""

import asyncio
import json
import random
import re
import sys

CHOICE = {"index": 0, "finish_reason": "stop", "delta": {"role": "assistant", "content": "Hello"}}
USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11}
CHUNK = {"id": "a", "object": "chat.completion.chunk", "model": "a", "usage": USAGE}
# The gateway asks for a stream, whatever its client asked for. The benchmark's bare proxy gets the same reply.
EVENTS = [json.dumps(CHUNK | {"choices": [CHOICE]}), json.dumps(CHUNK | {"choices": []}), "[DONE]"]
BODY = "".join(f"data: {event}\n\n" for event in EVENTS).encode()
REPLY = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
STREAM_REPLY = REPLY % (len(BODY), BODY)


async def read_message(reader):
    """Read a whole HTTP request or reply, and return it."""
    head = await reader.readuntil(b"\r\n\r\n")
    if length := re.search(rb"(?i)content-length: (\d+)", head):
        return head + await reader.readexactly(int(length[1]))
    return head


def reply_to_agent():
    """Return a whole answer with new logprobs, since a replica's agent checks that an adapter changes them."""
    choice = {"index": 0, "text": "a", "logprobs": {"top_logprobs": [{"a": -random.random()}]}}
    body = json.dumps({"choices": [choice], "usage": USAGE}).encode()
    return REPLY % (len(body), body)


async def answer(reader, writer):
    try:
        while message := await read_message(reader):
            writer.write(reply_to_agent() if message.startswith(b"POST /v1/completions") else STREAM_REPLY)
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main():
    server = await asyncio.start_server(answer, "127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1]), backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
