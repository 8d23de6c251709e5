"""Loading a model, finding its parts, prompting it, decoding and editing."""
