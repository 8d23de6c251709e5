"""The metrics, each of which gives a figure for every question."""
