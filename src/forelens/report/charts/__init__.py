"""Charts: Vega-Lite specifications, drawn once for the page and for export."""
