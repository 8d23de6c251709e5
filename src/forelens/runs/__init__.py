"""The run folder, and the workers that fill it."""
