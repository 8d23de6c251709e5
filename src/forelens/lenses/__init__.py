"""Lenses: their interface, their files, reading through them, and fitting them."""
