"""The `nomad` driver: each running box is a Nomad job, whose task runs another driver and dials back to the daemon.

In this package, "task" has Nomad's meaning: the process that a job runs on a node. It is not a user's delegated task.

`node/` is the code of that task. It shares `tunnel` and `blocks` with the daemon, and imports nothing else from this
package, so that it starts quickly.
"""
