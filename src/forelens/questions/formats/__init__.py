"""From a file of any supported format to rows of named cells. `files` chooses the reader."""
