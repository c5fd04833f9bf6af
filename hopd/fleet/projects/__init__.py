"""Projects: their stored options, and the prepared machines that their tasks are copies of."""
