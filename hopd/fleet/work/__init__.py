"""Runs, delegations and sessions, and each box's `status`."""
