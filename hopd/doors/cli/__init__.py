"""The commands of `ssh cli@host`."""
