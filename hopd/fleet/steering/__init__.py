"""Correcting a run: messages to its agent, its steps, and rewinding it."""
