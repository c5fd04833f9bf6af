"""A box as the sandbox of a Deep Agent. It needs the extra `deepagents`."""

try:
    from hopd.deepagents._sandbox import HopdSandbox
except ModuleNotFoundError as error:
    if error.name != "deepagents":
        raise
    raise ModuleNotFoundError("hopd.deepagents needs its extra: pip install 'hopd[deepagents]'") from None

__all__ = ["HopdSandbox"]
