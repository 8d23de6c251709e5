"""From rows, and the role of each column, to questions. `rows` puts the parts together."""
