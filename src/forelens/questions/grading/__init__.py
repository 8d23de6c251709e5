"""Whether a reply is right. `replies` judges, from the `statements` and `numbers` in it."""
