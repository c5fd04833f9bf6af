"""Conversations with an agent. Each turn is a run."""
