"""Where thoughts come from: generated here, or imported."""
