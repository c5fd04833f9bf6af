"""A daemon that runs in memory, for the quick tests: the real fleet, store, control commands and link protocol, on a
fake driver and a virtual clock."""
