#!/usr/bin/env python3
"""A stand-in for vLLM that answers at once and uses almost no CPU. Of `vllm serve`'s arguments it reads `--port`."""

import asyncio
import json
import random
import re
import sys
from functools import cache
from itertools import pairwise

PROMPT_TOKENS = 9
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
# A longer stream is sent with a pause before each chunk, so that its reader is woken for each, as a real engine's is.
MAX_TOKENS_AT_ONCE = 8
PAUSE_SECONDS = 0.001


async def read_message(reader):
    """Read a whole HTTP request or reply, and return it."""
    head = await reader.readuntil(b"\r\n\r\n")
    if length := re.search(rb"(?i)content-length: (\d+)", head):
        return head + await reader.readexactly(int(length[1]))
    return head


def completion(tokens_so_far, *choices):
    usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": tokens_so_far}
    usage["total_tokens"] = PROMPT_TOKENS + tokens_so_far
    return json.dumps({"id": "a", "model": "a", "choices": choices, "usage": usage}).encode()


@cache
def reply_to_chat(tokens, stream, tokens_a_chunk):
    """Return the parts of a reply. As in vLLM, a stream's first token has a chunk of its own."""
    if not stream:
        message = {"role": "assistant", "content": " word" * tokens}
        body = completion(tokens, {"index": 0, "finish_reason": "length", "message": message})
        return [HEAD % len(body) + body]
    events = []
    for start, end in pairwise([0, *range(1, tokens, tokens_a_chunk), tokens]):
        choice = {"index": 0, "finish_reason": "length" if end == tokens else None}
        events.append(b"data: %s\n\n" % completion(end, choice | {"delta": {"content": " word" * (end - start)}}))
    events[-1] += b"data: %s\n\ndata: [DONE]\n\n" % completion(tokens)
    parts = [HEAD % sum(map(len, events)), *events]
    return parts if tokens > MAX_TOKENS_AT_ONCE else [b"".join(parts)]


def reply_to_agent():
    """Return a whole answer with new logprobs, since a replica's agent checks that an adapter changes them."""
    choice = {"index": 0, "text": "a", "logprobs": {"top_logprobs": [{"a": -random.random()}]}}
    body = completion(1, choice)
    return [HEAD % len(body) + body]


def reply_to(message):
    head, _, body = message.partition(b"\r\n\r\n")
    if not head.startswith(b"POST /v1/chat/completions"):
        return reply_to_agent()
    request = json.loads(body)
    return reply_to_chat(request.get("max_tokens") or 1, request.get("stream"), request.get("stream_interval", 1))


async def answer(reader, writer):
    try:
        while message := await read_message(reader):
            first, *others = reply_to(message)
            writer.write(first)
            for part in others:
                await asyncio.sleep(PAUSE_SECONDS)
                writer.write(part)
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main():
    server = await asyncio.start_server(answer, "127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1]), backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
