#!/usr/bin/env python3
"""A stand-in for vLLM that answers at once and uses almost no CPU. Of `vllm serve`'s arguments it reads `--port`."""

import asyncio
import json
import re
import sys

CHOICE = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hello"}}
USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11}
BODY = json.dumps({"id": "a", "object": "chat.completion", "model": "a", "choices": [CHOICE], "usage": USAGE}).encode()
REPLY = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(BODY), BODY)


async def read_message(reader):
    """Read a whole HTTP request or reply, and return its head."""
    head = await reader.readuntil(b"\r\n\r\n")
    if length := re.search(rb"(?i)content-length: (\d+)", head):
        await reader.readexactly(int(length[1]))
    return head


async def answer(reader, writer):
    try:
        while await read_message(reader):
            writer.write(REPLY)
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main():
    server = await asyncio.start_server(answer, "127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1]), backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
