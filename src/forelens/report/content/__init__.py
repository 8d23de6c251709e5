"""What pages, charts and the terminal all show: the same figures, words and colours."""
