"""The families of equal tiles."""

ROWS = {}
