"""Runs of an agent or a command in a box, and each box's `status`."""
