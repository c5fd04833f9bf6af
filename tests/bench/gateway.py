"""What the gateway adds to 50 streams at once, against a server that paces its tokens as a real one does."""

import asyncio
import json
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

from box_guest.protocol import GATEWAY_PORT
from tests.bench.figures import Ratio
from tests.support.daemon import daemon_at_work

DRIVER, FLAGS = "container", ()
BOXES, STREAMS_EACH, ROUNDS = 5, 10, 7
FIRST_TOKEN, TOKENS, BETWEEN_TOKENS = 0.6, 200, 0.02
# It starts its streams at an agreed moment, each with 50 KB of its own, and prints their times to the first token and
# to the last. Each stream starts at a random time within `spread` seconds of that moment.
CLIENT = r"""
import asyncio, json, os, random, sys, time
port, count, start, spread = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4])

async def stream():
    message = {"role": "user", "content": os.urandom(25_000).hex()}
    body = json.dumps({"model": "claude-sonnet-5-6", "stream": True, "messages": [message]})
    await asyncio.sleep(start + random.uniform(0, spread) - time.time())
    began, first, seen = time.time(), None, b""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/messages HTTP/1.1\r\nHost: model\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write((head + body).encode())
    while b"message_stop" not in seen:
        data = await reader.read(65536)
        assert data
        seen = seen[-20:] + data
        first = first or (b"text_delta" in seen and time.time() - began)
    writer.close()
    return first, time.time() - began

async def main():
    print(json.dumps(await asyncio.gather(*(stream() for _ in range(count)))))

asyncio.run(main())
"""


async def reply(reader, writer):
    def send(**event):
        writer.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
    began = time.monotonic()
    await asyncio.sleep(FIRST_TOKEN)
    writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
    send(type="message_start", message={"usage": {"input_tokens": 12_000}})
    send(type="content_block_start", index=0, content_block={"type": "text", "text": ""})
    for number in range(1, TOKENS + 1):
        send(type="content_block_delta", index=0, delta={"type": "text_delta", "text": "word "})
        await asyncio.sleep(began + FIRST_TOKEN + number * BETWEEN_TOKENS - time.monotonic())
    send(type="message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": TOKENS})
    send(type="message_stop")
    writer.close()


def times(commands, port, spread):
    """Returns each stream's time to its first token, and to its last."""
    words = [str(port), str(STREAMS_EACH), str(time.time() + 2), str(spread)]
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        clients = [stack.enter_context(subprocess.Popen([*command, *words], **pipes)) for command in commands]
        for client in clients:
            client.stdin.write(CLIENT.encode())
            client.stdin.close()
        return [pair for client in clients for pair in json.load(client.stdout)]


def measure(*_):
    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(reply, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    port = server.sockets[0].getsockname()[1]
    with daemon_at_work(f"http://127.0.0.1:{port}", "--driver", DRIVER) as daemon:
        person = daemon.start().person("alice")
        person.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
        for number in range(BOXES):
            person.ssh(f"box{number}", "true").ok()
        in_boxes = [person.argv(f"box{number}", "python3", "-") for number in range(BOXES)]
        for spread, start in ((2, "over 2 s"), (0, "at one instant")):
            ours, direct = [], []
            for _ in range(ROUNDS):
                ours += times(in_boxes, GATEWAY_PORT, spread)
                direct += times([[sys.executable, "-"]] * BOXES, port, spread)
            for index, token in enumerate(("first", "last")):
                name = f"{BOXES * STREAMS_EACH} streams that start {start}, to the {token} token"
                samples, baseline = ([pair[index] for pair in pairs] for pairs in (ours, direct))
                yield Ratio(name, samples, "a direct call", baseline, at_most=1.1)
