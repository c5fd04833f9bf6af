import asyncio
import sys

from box_guest.supervisor.wiring import Supervisor

asyncio.run(Supervisor().run(sys.argv[1]))
