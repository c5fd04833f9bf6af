"""`hopd-node`, the task of each of hopd's jobs. It does nothing until the daemon that it dials tells it what to do."""
