"""Names, change events, locks and the clock: what every other package uses."""
