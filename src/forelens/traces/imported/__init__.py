import_traces = None
