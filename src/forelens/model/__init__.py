"""A transformers model: loading it, prompting it, and reaching its layers and head."""
