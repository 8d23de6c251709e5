"""Where traces come from: the model thinks, or they are imported."""
