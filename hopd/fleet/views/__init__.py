"""Reading: what the doors show."""
