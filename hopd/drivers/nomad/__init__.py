"""The `nomad` driver: each running box is a Nomad job, whose task runs another driver and dials back to the daemon.

`node/` is that task. It shares `tunnel` and `blocks` with the daemon, and imports nothing else from
this package, so that it starts quickly.
"""
