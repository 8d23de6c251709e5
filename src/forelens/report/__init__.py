"""What people read: pages, charts and terminal output. Nothing here needs a model."""
