"""Fit a Jacobian or a tuned lens to a model, on a corpus of plain text."""
