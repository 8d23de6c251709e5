"""The processes that hold a model and do the work."""
