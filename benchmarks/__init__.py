"""Each stage, timed beside its peer."""
