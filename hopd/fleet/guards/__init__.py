"""Loops that act on boxes unasked: when one is idle, when its time is up, or when the host runs short."""
