"""hopd gives coding agents their own VMs.

Only `hopd.client`, `hopd.deepagents` and the driver protocol, `hopd.drivers`, are public.
"""
