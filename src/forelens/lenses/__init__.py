"""Lenses: what one is, its files, reading through it, and fitting each kind."""
