"""From readings to scores, intervals and verdicts. Nothing here needs a model."""
