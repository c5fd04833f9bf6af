"""Both ends of a link, in memory."""

import asyncio

from box_guest.protocol import wire
from box_guest.protocol.streams import Link

NONCE = b"12345678"


class Wire:
    def __init__(self):
        self.writable = asyncio.Event()
        self.writable.set()
        self.decoder = wire.Decoder()
        self.decoder.feed(wire.encode_greeting(wire.Greeting(NONCE)))
        self.carried = 0

    def write(self, data):
        self.carried += len(data)
        for frame in self.decoder.feed(data):
            self.far_end.take(frame)


def linked_pair():
    """The guest's end, the daemon's, and a list of the streams that either has been sent."""
    up, down, accepted = Wire(), Wire(), []
    guest = down.far_end = Link(up, NONCE, accepted.append, daemon=False)
    daemon = up.far_end = Link(down, NONCE, accepted.append, daemon=True)
    return guest, daemon, accepted


async def stream_pair():
    guest, _, accepted = linked_pair()
    near = await guest.open({})
    await accepted[0].receive()
    return near, accepted[0]
