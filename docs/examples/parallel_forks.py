"""Prepares one box, and tries three things at once, each in a copy of it."""

import asyncio

from hopd.client import AsyncBox, AsyncHopd

TOOLS = ("gzip", "zstd", "cat")


async def attempt(copy: AsyncBox, tool: str) -> tuple[int, str]:
    async with copy:  # It is deleted afterwards.
        result = await copy.exec(f"{tool} < data > packed && mv packed data && wc -c < data")
        return int(result.stdout), tool


async def main() -> None:
    async with AsyncHopd() as hopd, await hopd.boxes.create(size="small") as prepared:
        await prepared.exec("seq 100000 > data")
        copies = await prepared.fork(*(f"{prepared.name}-{tool}" for tool in TOOLS))
        for size, tool in sorted(await asyncio.gather(*map(attempt, copies, TOOLS))):
            print(f"{tool}: {size} bytes")


asyncio.run(main())
