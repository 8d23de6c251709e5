"""From the questions' outcomes to tables, chosen layers, and counts of what was left out."""
