"""From intervals to answers, and from answers to sentences."""
