"""MCP, for a model that runs the fleet or works in one box."""
