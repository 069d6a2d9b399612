"""The families of pieces of several sizes, and of patch budgets."""

ROWS = {}
