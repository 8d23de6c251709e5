"""Experiments on a finished run. The module `NAME` runs one, and `NAME_verdicts` judges it."""
