"""Runs of an agent or a command in a box, the sessions that are made of them, and each box's `status`."""
