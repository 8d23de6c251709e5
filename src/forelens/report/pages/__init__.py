"""Self-contained HTML pages: their templates, their assets, and what fills them."""
