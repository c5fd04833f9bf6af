"""`top`: the fleet, live in a terminal. prompt_toolkit draws it, and sends only the cells that have changed."""
