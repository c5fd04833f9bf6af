"""What hopd can be asked to do, and what it answers. This package imports nothing of the daemon.

`table.py` lists every operation. The other modules hold their requests and replies, with the help text. The command
line, MCP, the HTTP API, the SDK, the task file and the command reference are all made from these.
"""
