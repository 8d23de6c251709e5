"""The inference engine: continuous batching over a KV cache."""
