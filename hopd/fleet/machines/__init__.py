"""Running machines, and each box's `state`."""
