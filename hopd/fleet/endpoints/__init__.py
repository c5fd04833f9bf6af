"""Where a run's model is, and what it costs."""
