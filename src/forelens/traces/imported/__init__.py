"""Traces that were generated elsewhere: by vLLM, by a chat server, or in another run."""

from forelens.traces.imported.loading import Imported, import_traces

__all__ = ["Imported", "import_traces"]
