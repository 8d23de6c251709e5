"""The data behind the trace explorer: thoughts beside what each lens reads in them."""
