"""The ways in. A door parses, calls the fleet and renders. It holds no rules."""
