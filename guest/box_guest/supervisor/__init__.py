"""A box's first process. It holds the link, and does in the box whatever the daemon asks."""
